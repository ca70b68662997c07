// Paddle's collective slots and its resharding, both served by the package distributed/. A
// communicator is the address of a group, which Python keeps for as long as the job lasts.
#include "shim.h"

#include "interpose.h"
#include "outputs.h"
#include "paddle/phi/backends/context_pool.h"
#include "paddle/phi/backends/device_ext.h"
#include "paddle/phi/core/distributed/auto_parallel/dist_tensor.h"
#include "paddle/phi/core/distributed/auto_parallel/reshard/reshard_function.h"
#include "paddle/phi/core/distributed/comm_context_manager.h"
#include "paddle/phi/core/distributed/types.h"
#include "paddle/phi/core/distributed/xccl_comm_context.h"

namespace shim {
namespace {

using phi::distributed::DistTensor;
using phi::distributed::ReshardFunction;
using phi::distributed::TensorDistAttr;
using phi::distributed::XCCLCommContext;

PyObject *slots, *reshard;

PyObject *group_of(C_CCLComm communicator) { return reinterpret_cast<PyObject *>(communicator); }
phi::Place current_place() { return phi::CustomPlace(device_type, current_card); }

// The header's own GetInstance would give this library a second, empty manager.
XCCLCommContext *communicator_named(int id) {
  phi::distributed::CommContextManager *manager;
  Library("libphi_core.so")
      .find("_ZZN3phi11distributed18CommContextManager11GetInstanceEvE8instance", manager);
  return static_cast<XCCLCommContext *>(manager->Get(std::to_string(id)));
}

// ---- The slots ---------------------------------------------------------------------------------

struct Buffer {
  const void *address;
  size_t count;
  C_DataType dtype;
  bool is_written;

  Ref object() const {
    void *real = count ? settled(address, is_written) : nullptr;
    return Ref(Py_BuildValue("Kni", reinterpret_cast<unsigned long long>(real), count, dtype));
  }
};

template <typename... Objects>
Ref call_slots(const char *method, const Objects &...objects) {
  return invoke(Ref(PyObject_GetAttrString(slots, method)), objects...);
}

// Makes a slot's stream the current one. Memory from `allocate` may still be in use on the first.
class InSlot {
 public:
  explicit InSlot(C_Stream given) : stream_(after_first(given)), scope_(stream_) {}

 private:
  static bridge_stream *after_first(C_Stream given) {
    if (closed) fail(common::UNAVAILABLE, "the device is closed, since Python is exiting");
    bridge_stream *first = card_at(current_card).first_stream;
    bridge_stream *stream = given ? reinterpret_cast<bridge_stream *>(given) : first;
    if (stream == first) return first;
    bridge_event *event;
    check(host->record_event(first, &event));
    dsdk_status status = host->order_after(stream, event);
    host->destroy_event(event);
    check(status);
    return stream;
  }

  bridge_stream *stream_;
  OnStream scope_;
};

// `parts` says how many times `count` each buffer holds: none, once, or once for each rank.
enum Parts { NONE, ONE, EACH };
struct Operand {
  const void *address;
  Parts parts;
};

C_Status collective(int kind, Operand source, Operand target, size_t count, C_DataType dtype,
                    C_CCLReduceOp reduction, size_t peer, C_CCLComm communicator, C_Stream stream) {
  Gil gil;
  PyObject *group = group_of(communicator);
  size_t ranks = PyLong_AsSize_t(Ref(PyObject_GetAttrString(group, "size")));
  auto buffer = [&](Operand x, bool is_written) {
    if (x.parts == NONE) return borrowed(Py_None);
    return Buffer{x.address, x.parts == EACH ? count * ranks : count, dtype, is_written}.object();
  };
  Ref from = buffer(source, false), to = buffer(target, true);
  InSlot scope(stream);
  ToPython convert;
  call_slots("collective", group, convert(kind), from, to, convert(static_cast<int>(reduction)),
             convert(static_cast<int64_t>(peer)));
  return C_SUCCESS;
}

C_Status all_to_all(const void **from, const size_t *from_counts, const C_DataType *from_dtypes,
                    void **to, const size_t *to_counts, const C_DataType *to_dtypes, size_t,
                    size_t ranks, C_CCLComm communicator, C_Stream stream) {
  std::vector<Buffer> sources, targets;
  for (size_t i = 0; i < ranks; i++) {
    sources.push_back({from[i], from_counts[i], from_dtypes[i], false});
    targets.push_back({to[i], to_counts[i], to_dtypes[i], true});
  }
  Gil gil;
  auto object = [](const Buffer &x) { return x.object(); };
  Ref sent = tuple_of(sources, object), received = tuple_of(targets, object);
  InSlot scope(stream);
  call_slots("all_to_all", group_of(communicator), sent, received);
  return C_SUCCESS;
}

// The ranks have met before Paddle asks, so the id that it carries between them means nothing.
void serve_joining(C_DeviceInterface &table) {
  table.xccl_get_unique_id_size = [](size_t *bytes) {
    *bytes = 1;
    return C_SUCCESS;
  };
  table.xccl_get_unique_id = [](C_CCLRootId *id) {
    std::memset(id->data, 1, id->sz);
    return C_SUCCESS;
  };
  table.xccl_comm_init_rank = [](size_t, C_CCLRootId *, size_t, C_CCLComm *result) {
    Gil gil;
    *result = reinterpret_cast<C_CCLComm>(Py_NewRef(call_slots("join")));
    return C_SUCCESS;
  };
  table.xccl_destroy_comm = [](C_CCLComm) { return C_SUCCESS; };
  table.xccl_get_comm_name = [](C_CCLComm communicator, char *name) {
    constexpr size_t ROOM = 128;
    Gil gil;
    Ref text(PyObject_GetAttrString(group_of(communicator), "name"));
    snprintf(name, ROOM, "%s", PyUnicode_AsUTF8(text));
    return C_SUCCESS;
  };
}

// Paddle's groups refuse an average, although the slots take one.
struct AverageOverride {
  using ReduceOp = phi::distributed::ReduceOp;
  static inline phi::ccl::CCLReduceOp (*usual)(ReduceOp);

  static phi::ccl::CCLReduceOp run(ReduceOp op) {
    return op == ReduceOp::AVG ? phi::ccl::AVG : usual(op);
  }
};

// ---- Resharding --------------------------------------------------------------------------------

// In the order of resharding.py's `_Placed`.
Ref object_of(const TensorDistAttr &placed) {
  const phi::distributed::ProcessMesh &mesh = placed.process_mesh();
  std::vector<int64_t> factors, partial(mesh.ndim(), -1);
  for (int64_t dim = 0; dim < mesh.ndim(); dim++) factors.push_back(placed.get_split_factor(dim));
  for (auto [dim, kind] : placed.partial_status()) partial.at(dim) = static_cast<int64_t>(kind);
  ToPython convert;
  std::array parts = {convert(mesh.shape()), convert(mesh.process_ids()),
                      convert(placed.multi_dims_mapping()), convert(factors), convert(partial)};
  return tuple_of(parts, [](const Ref &x) { return x; });
}

// Paddle chooses a function before it says for which device. So this one is always chosen.
class Resharding final : public ReshardFunction {
 public:
  static inline ReshardFunction *(*paddles_choice)(const DistTensor &, const TensorDistAttr &);

  static ReshardFunction *choose(const DistTensor &, const TensorDistAttr &) {
    static auto *only = new Resharding;
    return only;
  }

  bool IsSuitable(const DistTensor &, const TensorDistAttr &) override { return true; }
  std::string Name() override { return "Reshard"; }

  // `out` may be `in`.
  void Eval(phi::DeviceContext *context, const DistTensor &in, const TensorDistAttr &wanted,
            DistTensor *out) override {
    const phi::Place &place = context->GetPlace();
    if (!is_ours(place)) return paddles_choice(in, wanted)->Eval(context, in, wanted, out);
    const TensorDistAttr target = wanted;
    const phi::DDim dims = in.dims();
    DenseTensor value(std::make_shared<phi::Allocation>(nullptr, 0, place), in.value().meta());
    PyObject *device = card_at(place.GetDeviceId()).object;
    OnStream scope(stream_of(*context));
    Gil gil;
    ToPython convert;
    Ref part = invoke(reshard, device, convert(in.dtype()), tensor_of(&in.value(), device),
                      tuple_of(dims, convert), object_of(in.dist_attr()), object_of(target));
    if (PyTuple_Check(static_cast<PyObject *>(part))) {
      describe(value, in.dtype(), dims_of(part));
    } else if (part != Py_None) {
      value = DenseTensor();
      describe(value, in.dtype(), dims_of(Ref(PyObject_GetAttrString(part, "shape"))));
      hold(value, PyLong_AsVoidPtr(invoke(hooks.adopt, part)), place);
    }
    SetValue(out, value);
    SetDistProps(out, dims, target);
  }
};

// Where a tensor is said to be on a rank outside its mesh, and so where that rank receives it.
struct DefaultPlaceOverride {
  static inline phi::Place (*usual)();

  static phi::Place run() {
    const char *backend = std::getenv("PADDLE_DISTRI_BACKEND");
    return backend && backend == std::string("xccl") ? current_place() : usual();
  }
};

}  // namespace

void serve_collectives(C_DeviceInterface &table) {
  serve_joining(table);
  table.xccl_all_reduce = [](void *from, void *to, size_t count, C_DataType dtype, C_CCLReduceOp op,
                             C_CCLComm group, C_Stream stream) {
    return collective(DSDK_COLLECTIVE_ALL_REDUCE, {from, ONE}, {to, ONE}, count, dtype, op, 0,
                      group, stream);
  };
  table.xccl_reduce = [](void *from, void *to, size_t count, C_DataType dtype, C_CCLReduceOp op,
                         size_t root, C_CCLComm group, C_Stream stream) {
    return collective(DSDK_COLLECTIVE_REDUCE, {from, ONE}, {to, ONE}, count, dtype, op, root, group,
                      stream);
  };
  table.xccl_broadcast = [](void *data, size_t count, C_DataType dtype, size_t root,
                            C_CCLComm group, C_Stream stream) {
    return collective(DSDK_COLLECTIVE_BROADCAST, {data, ONE}, {data, ONE}, count, dtype, SUM, root,
                      group, stream);
  };
  table.xccl_all_gather = [](void *from, void *to, size_t count, C_DataType dtype, C_CCLComm group,
                             C_Stream stream) {
    return collective(DSDK_COLLECTIVE_ALL_GATHER, {from, ONE}, {to, EACH}, count, dtype, SUM, 0,
                      group, stream);
  };
  table.xccl_reduce_scatter = [](void *from, void *to, size_t count, C_DataType dtype,
                                 C_CCLReduceOp op, C_CCLComm group, C_Stream stream) {
    return collective(DSDK_COLLECTIVE_REDUCE_SCATTER, {from, EACH}, {to, ONE}, count, dtype, op, 0,
                      group, stream);
  };
  table.xccl_send = [](void *from, size_t count, C_DataType dtype, size_t peer, C_CCLComm group,
                       C_Stream stream) {
    return collective(DSDK_COLLECTIVE_SEND, {from, ONE}, {}, count, dtype, SUM, peer, group,
                      stream);
  };
  table.xccl_recv = [](void *to, size_t count, C_DataType dtype, size_t peer, C_CCLComm group,
                       C_Stream stream) {
    return collective(DSDK_COLLECTIVE_RECEIVE, {}, {to, ONE}, count, dtype, SUM, peer, group,
                      stream);
  };
  table.xccl_all_to_all = all_to_all;
  table.xccl_group_start = [] {
    Gil gil;
    call_slots("start_batch");
    return C_SUCCESS;
  };
  table.xccl_group_end = [] {
    Gil gil;
    call_slots("end_batch");
    return C_SUCCESS;
  };
}

PyObject *group_of(const phi::DeviceContext &context) {
  auto *known = dynamic_cast<XCCLCommContext *>(context.GetCommContext());
  if (!known) fail(common::UNAVAILABLE, "this op needs a group: call init_parallel_env first");
  return group_of(reinterpret_cast<C_CCLComm>(known->GetXcclComm()));
}

}  // namespace shim

using namespace shim;

// Takes slots.py's `Slots` and resharding.py's `reshard`, and installs the overrides.
EXPORTED PyObject *dsdk_paddle_serve_ranks(PyObject *given_slots, PyObject *given_reshard) try {
  slots = Py_NewRef(given_slots);
  reshard = Py_NewRef(given_reshard);
  for (const char *name : {"libphi_core.so", "libpaddle.so"}) {
    Library library(name);
    library.interpose(
        "_ZN3phi11distributed27ChooseProperReshardFunctionERKNS0_10DistTensorERKNS0_"
        "14TensorDistAttrE",
        Resharding::choose, Resharding::paddles_choice);
    library.interpose("_ZN3phi11distributed15GetDefaultPlaceEv", DefaultPlaceOverride::run,
                      DefaultPlaceOverride::usual);
  }
  Library("libpaddle.so")
      .interpose("_ZN6paddle11distributed13ToXCCLRedTypeEN3phi11distributed8ReduceOpE",
                 AverageOverride::run, AverageOverride::usual);
  Py_RETURN_NONE;
} catch (const std::exception &error) {
  return PyErr_Format(PyExc_RuntimeError, "%s", error.what());
}

// A program runs a collective in its group's context, which Paddle makes only for its own devices.
// This one shares the kernels' stream, so that the collective needs no events.
EXPORTED PyObject *dsdk_paddle_give_context(int card, int id) try {
  phi::CustomPlace place(device_type, card);
  auto &usual = *static_cast<phi::CustomContext *>(phi::DeviceContextPool::Instance().Get(place));
  auto context = std::make_unique<phi::CustomContext>(place);
  context->SetAllocator(&usual.GetAllocator());
  context->SetHostAllocator(&usual.GetHostAllocator());
  context->SetZeroAllocator(&usual.GetZeroAllocator());
  context->SetHostZeroAllocator(&usual.GetHostZeroAllocator());
  context->SetGenerator(usual.GetGenerator());
  context->SetHostGenerator(usual.GetHostGenerator());
  context->SetStream(usual.GetStream());
  communicator_named(id)->SetDevContext(std::move(context));
  Py_RETURN_NONE;
} catch (const std::exception &error) {
  return PyErr_Format(PyExc_RuntimeError, "%s", error.what());
}

// Does for the next kernel what Paddle does for most collectives.
EXPORTED PyObject *dsdk_paddle_choose_group(int card, int id) try {
  phi::DeviceContextPool::Instance()
      .Get(phi::CustomPlace(device_type, card))
      ->SetCommContext(communicator_named(id));
  Py_RETURN_NONE;
} catch (const std::exception &error) {
  return PyErr_Format(PyExc_RuntimeError, "%s", error.what());
}

// Calls `work`, with the stream of Paddle's kernels as the current one.
EXPORTED PyObject *dsdk_paddle_on_compute_stream(PyObject *work) try {
  OnStream scope(stream_of(*phi::DeviceContextPool::Instance().Get(current_place())));
  return PyObject_CallNoArgs(work);
} catch (const std::exception &error) {
  return PyErr_Format(PyExc_RuntimeError, "%s", error.what());
}

// Calls `work`. The streams that Paddle makes meanwhile serve only collectives.
EXPORTED PyObject *dsdk_paddle_for_collectives(int card, PyObject *work) try {
  phi::DeviceContextPool::Instance().Get(phi::CustomPlace(device_type, card));  // makes the first
  is_for_collectives = true;
  PyObject *result = PyObject_CallNoArgs(work);
  is_for_collectives = false;
  return result;
} catch (const std::exception &error) {
  return PyErr_Format(PyExc_RuntimeError, "%s", error.what());
}
