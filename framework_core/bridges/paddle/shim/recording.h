// While a program runs, its kernels are written on a tape, which graphs/ then runs as one graph.
//
// Paddle's interpreter goes on inferring shapes, branching and freeing tensors. A recorded kernel's
// results get placeholders for addresses. The tape is flushed when the program ends, or as soon as
// anything else needs memory that it writes. Only the results that Paddle still holds by then
// become outputs of the graph.
#pragma once

#include <algorithm>
#include <map>
#include <optional>

#include "outputs.h"

namespace shim {

// What one kernel does with one set of shapes and attributes: see graphs/steps.py.
struct Step {
  struct Result {
    phi::DataType dtype;
    phi::DDim dims;
    size_t bytes() const { return common::product(dims) * phi::SizeOf(dtype); }
  };
  PyObject *object = nullptr;  // null if the call cannot be recorded
  bool is_random = false;
  std::vector<std::optional<Result>> results;  // for each output that is wanted

  // From what the hook `step` returns.
  explicit Step(PyObject *answer) {
    if (answer == Py_None) return;
    PyObject *step, *described;
    int draws;
    if (!PyArg_ParseTuple(answer, "OpO!", &step, &draws, &PyTuple_Type, &described)) {
      fail_as_python_did();
    }
    for (Py_ssize_t i = 0; i < PyTuple_GET_SIZE(described); i++) {
      PyObject *item = PyTuple_GET_ITEM(described, i), *shape;
      const char *dtype;
      auto &result = results.emplace_back();
      if (item == Py_None) continue;
      if (!PyArg_ParseTuple(item, "sO!", &dtype, &PyTuple_Type, &shape)) fail_as_python_did();
      result = Result{phi::StringToDataType(dtype), dims_of(shape)};
    }
    object = Py_NewRef(step);
    is_random = draws;
  }
  Step(const Step &) = delete;
  ~Step() {
    if (!object || closed) return;
    Gil gil;
    Py_DECREF(object);
  }
};

inline bool has_elements(const DenseTensor *x) { return x && x->initialized() && x->numel() > 0; }

// All that a lowering can see of a call, as bytes.
class CallKey {
 public:
  CallKey(const void *kernel, const KernelCall &call) {
    (*this)(reinterpret_cast<uintptr_t>(kernel));
    (*this)(call.context->GetPlace().GetDeviceId());
    for (const Few<Group> *groups : {&call.inputs, &call.outputs}) {
      for (const Group &group : *groups) {
        (*this)(group.size());
        for (const DenseTensor *x : group) add(x, groups == &call.inputs);
      }
    }
    for (const phi::Attribute &attribute : call.attributes) {
      (*this)(attribute.index());
      paddle::visit([this](const auto &x) { (*this)(x); }, attribute);
    }
  }

  std::string bytes;

 private:
  void add(const DenseTensor *x, bool is_input) {
    (*this)(static_cast<char>(!x ? 0 : is_input && has_elements(x) ? 1 : 2));
    if (!x) return;
    (*this)(x->dtype());
    (*this)(x->dims().size());
    for (int i = 0; i < x->dims().size(); i++) (*this)(x->dims()[i]);
  }

  template <typename T>
  void operator()(const T &x) {  // as for `ToPython`, a place counts for nothing
    if constexpr (std::is_arithmetic_v<T> || std::is_enum_v<T>) {
      bytes.append(reinterpret_cast<const char *>(&x), sizeof x);
    }
  }
  template <typename T>
  void operator()(const std::vector<T> &items) {
    (*this)(items.size());
    for (const T &x : items) (*this)(x);
  }
  void operator()(const std::string &x) {
    (*this)(x.size());
    bytes += x;
  }
  void operator()(const phi::IntArray &x) { (*this)(x.GetData()); }
  void operator()(const phi::Scalar &x) {
    (*this)(x.dtype());
    if (x.dtype() == phi::DataType::INT64 || x.dtype() == phi::DataType::UINT64) {
      return (*this)(x.to<int64_t>());
    }
    auto z = x.to<phi::dtype::complex<double>>();
    (*this)(z.real);
    (*this)(z.imag);
  }
};

// The step of a call. `describe` is called with the GIL, and only for a call that is new.
template <typename Describe>
std::shared_ptr<Step> step_of(const void *kernel, const KernelCall &call, Describe describe) {
  using Known = std::unordered_map<std::string, std::shared_ptr<Step>>;
  constexpr size_t KEPT = 1 << 15;
  static auto &known = *new Known;
  static std::mutex lock;  // nothing takes the GIL while it holds this
  std::string key = std::move(CallKey(kernel, call).bytes);
  {
    std::lock_guard guard(lock);
    if (auto found = known.find(key); found != known.end()) return found->second;
  }
  Gil gil;
  auto step = std::make_shared<Step>(describe());
  Known dropped;
  std::lock_guard guard(lock);
  if (known.size() == KEPT) known.swap(dropped);
  return known.try_emplace(std::move(key), step).first->second;
}

// One run of one program, on one thread. A block of `if` or `while` is a program of its own.
class Tape {
 public:
  static inline thread_local Tape *current;

  explicit Tape(const void *program)
      : program_(program), outer_(current), start_(outer_ ? outer_->start_ : Adopted::serials++) {
    if (outer_) outer_->flush();
    current = this;
  }
  ~Tape() { current = outer_; }

  // Whether a lowering could be given these inputs later.
  static bool can_take(const KernelCall &call) {
    for (const Group &group : call.inputs) {
      for (const DenseTensor *x : group) {
        if (has_elements(x) && !(is_dense(*x) && is_adopted(*x, call))) return false;
      }
    }
    return true;
  }

  // False if the call must run by itself, since it shares memory in a way that values cannot.
  bool record(std::shared_ptr<Step> step, const KernelCall &call, bridge_stream *stream) {
    if (stream != work_.stream) flush();
    Few<Use> reads, writes;
    Few<std::pair<DenseTensor *, const Step::Result *>> outs;
    for (const Group &group : call.inputs) {
      for (DenseTensor *x : group) {
        if (has_elements(x)) reads.push_back({x, {x->meta().offset, bytes_of(*x), x->dtype()}});
      }
    }
    auto result = step->results.begin();
    for (const Group &group : call.outputs) {
      for (DenseTensor *out : group) {
        const std::optional<Step::Result> *given = out ? &*result++ : nullptr;
        if (!given || !*given) continue;
        outs.emplace_back(out, &**given);
        if (!is_seen_by_others(*out, (*given)->bytes(), call)) continue;
        if (!is_adopted(*out, call)) return false;
        writes.push_back({out, {out->meta().offset, (*given)->bytes(), (*given)->dtype}});
      }
    }
    if (overlap(reads, writes)) return false;

    work_.stream = stream;
    work_.card = call.context->GetPlace().GetDeviceId();
    for (const Use &use : reads) work_.operands.push_back(region_of(use).value);
    const Use *write = writes.begin();
    for (auto [out, described] : outs) {
      describe(*out, described->dtype, described->dims);
      int64_t value = work_.values++;
      if (write != writes.end() && write->tensor == out) {
        region_of(*write++).value = value;
        memory_at(out->Holder()->ptr())->is_written = true;
      } else {
        promise(*out, value, call.context->GetPlace());
      }
    }
    if (step->is_random) work_.keys.push_back(call.context->GetGenerator()->Random64());
    work_.steps.push_back(std::move(step));
    return true;
  }

  // Before something else reads or writes the memory at this address.
  void settle(const void *address, bool writes) {
    const Memory *memory = memory_at(address);
    if (memory && (writes || memory->is_written)) flush();
  }

  // Before a kernel that runs at once.
  void settle(const KernelCall &call) {
    for (const Few<Group> *groups : {&call.inputs, &call.outputs}) {
      for (const Group &group : *groups) {
        for (const DenseTensor *x : group) {
          if (x && !DenseTensor::classof(x)) return flush();
          if (x && x->initialized()) settle(x->Holder()->ptr(), groups == &call.outputs);
        }
      }
    }
  }

  // Paddle may have read a placeholder just before the flush that replaced it.
  void *translated(const void *address) const {
    auto *byte = static_cast<char *>(const_cast<void *>(address));
    if (!Adopted::is_placeholder(address)) return byte;
    for (const Move &move : moves_) {
      if (byte >= move.from && byte < move.from + move.bytes) return move.to + (byte - move.from);
    }
    return byte;
  }

  // If it fails, the tensors that it was to compute are left without memory.
  void flush() {
    if (work_.steps.empty()) return;
    Work work = std::exchange(work_, {});
    std::vector<int64_t> finals;  // pairs of a value and the input that it is stored to, or -1
    std::vector<Adopted *> promised;
    moves_.clear();
    for (const Memory &memory : work.memories) {
      if (!memory.is_written || memory.holder.use_count() == 1) continue;
      const Region &region = memory.regions[0];
      finals.insert(finals.end(), {region.value, region.input});
      if (region.input >= 0) continue;
      promised.push_back(static_cast<Adopted *>(memory.holder.get()));
      moves_.push_back({static_cast<char *>(memory.holder->ptr()), nullptr, region.place.bytes});
      promised.back()->set_ptr(nullptr);
    }
    if (closed) fail(common::UNAVAILABLE, "the device is closed, since Python is exiting");
    OnStream scope(work.stream);
    Gil gil;
    Ref addresses = run(work, finals);
    for (size_t i = 0; i < promised.size(); i++) {
      PyObject *address = PyTuple_GET_ITEM(static_cast<PyObject *>(addresses), i);
      promised[i]->adopt(moves_[i].to = static_cast<char *>(PyLong_AsVoidPtr(address)));
    }
  }

 private:
  struct Place {
    size_t offset, bytes;
    phi::DataType dtype;
    bool operator!=(const Place &x) const {
      return offset != x.offset || bytes != x.bytes || dtype != x.dtype;
    }
  };
  struct Use {
    DenseTensor *tensor;
    Place place;
  };
  // Results are numbered from 0, and input i is the value ~i.
  struct Region {
    Place place;
    int64_t value, input;
  };
  // One that is written has a single region. So each region holds a whole value at any time.
  struct Memory {
    std::shared_ptr<phi::Allocation> holder;
    paddle::small_vector<Region, 1> regions;
    bool is_written;
  };
  struct Input {
    Adopted *holder;
    Place place;
    phi::DDim dims;
  };
  struct Work {
    bridge_stream *stream = nullptr;
    int card = 0;
    int64_t values = 0;
    std::vector<std::shared_ptr<Step>> steps;
    std::vector<int64_t> operands;
    std::vector<uint64_t> keys;
    std::vector<Input> inputs;
    std::deque<Memory> memories;
    std::map<const void *, size_t> by_address;
  };
  struct Move {
    char *from, *to;
    size_t bytes;
  };

  static bool is_adopted(const DenseTensor &x, const KernelCall &call) {
    return x.place() == call.context->GetPlace() && dynamic_cast<Adopted *>(x.Holder().get());
  }

  Memory *memory_at(const void *address) {
    auto after = work_.by_address.upper_bound(address);
    if (after == work_.by_address.begin()) return nullptr;
    Memory &memory = work_.memories[std::prev(after)->second];
    const char *end = static_cast<char *>(memory.holder->ptr()) + memory.holder->size();
    return address < end ? &memory : nullptr;
  }

  Memory &add_memory(const DenseTensor &x, bool is_written) {
    work_.by_address[x.Holder()->ptr()] = work_.memories.size();
    return work_.memories.emplace_back(Memory{x.Holder(), {}, is_written});
  }

  // As `stays_in_place`, but the tape's own reference does not count.
  bool is_seen_by_others(const DenseTensor &out, size_t bytes, const KernelCall &call) {
    const auto &holder = out.Holder();
    if (!out.initialized() || !bytes || holder->place() != call.context->GetPlace() ||
        holder->size() < out.meta().offset + bytes) {
      return false;
    }
    return !is_adopted(out, call) || holder.use_count() > (memory_at(holder->ptr()) ? 2 : 1);
  }

  // Whether memory that is written would be used in more than one way.
  bool overlap(const Few<Use> &reads, const Few<Use> &writes) {
    for (const Few<Use> *uses : {&reads, &writes}) {
      for (const Use &use : *uses) {
        for (const Use &write : writes) {
          if (use.tensor->Holder() == write.tensor->Holder() && use.place != write.place)
            return true;
        }
        const Memory *memory = memory_at(use.tensor->Holder()->ptr());
        if (!memory || (uses == &reads && !memory->is_written)) continue;
        if (memory->regions.size() > 1 || memory->regions[0].place != use.place) return true;
      }
    }
    return false;
  }

  Region &region_of(const Use &use) {
    Memory *memory = memory_at(use.tensor->Holder()->ptr());
    if (!memory) memory = &add_memory(*use.tensor, false);
    for (Region &region : memory->regions) {
      if (!(region.place != use.place)) return region;
    }
    int64_t input = work_.inputs.size();
    auto *holder = static_cast<Adopted *>(memory->holder.get());
    work_.inputs.push_back({holder, use.place, use.tensor->dims()});
    return memory->regions.emplace_back(Region{use.place, ~input, input});
  }

  void promise(DenseTensor &out, int64_t value, const phi::Place &place) {
    size_t bytes = bytes_of(out);
    if (!bytes) return hold(out, nullptr, place);
    hold(out, Adopted::placeholder(bytes), place);
    add_memory(out, true).regions.push_back({{0, bytes, out.dtype()}, value, -1});
  }

  // Gives the addresses of the finals that are not stored.
  Ref run(const Work &work, const std::vector<int64_t> &finals) const {
    auto packed = [](const std::vector<int64_t> &numbers) {
      auto *bytes = reinterpret_cast<const char *>(numbers.data());
      return Ref(PyBytes_FromStringAndSize(bytes, numbers.size() * sizeof(int64_t)));
    };
    PyObject *device = cards[work.card].object;
    std::vector<int64_t> offsets;
    Ref inputs = tuple_of(work.inputs, [&](const Input &x) {
      offsets.push_back(x.place.offset);
      Ref address(PyLong_FromVoidPtr(static_cast<char *>(x.holder->ptr()) + x.place.offset));
      return invoke(hooks.at, device, address, layout_of(x.place.dtype, x.dims, nullptr));
    });
    Ref serials = tuple_of(work.inputs, [&](const Input &x) {
      return ToPython()(x.holder->serial < start_ ? x.holder->watched_serial() : 0);
    });
    Ref steps = tuple_of(work.steps, [](const auto &step) { return borrowed(step->object); });
    Ref keys = tuple_of(work.keys, [](uint64_t x) { return Ref(PyLong_FromUnsignedLongLong(x)); });
    Ref tape(PyTuple_Pack(
        4, static_cast<PyObject *>(steps), static_cast<PyObject *>(packed(work.operands)),
        static_cast<PyObject *>(packed(finals)), static_cast<PyObject *>(packed(offsets))));
    Ref program(PyLong_FromVoidPtr(const_cast<void *>(program_)));
    return invoke(hooks.flush, program, ToPython()(start_), tape, inputs, serials, keys);
  }

  const void *program_;
  Tape *outer_;
  int64_t start_;  // memory with a lower serial was there before the outermost program began
  Work work_;
  std::vector<Move> moves_;  // of the last flush
};

}  // namespace shim
