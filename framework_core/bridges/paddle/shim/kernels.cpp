// Registers the device's kernels. Each takes its signature from Paddle's CPU kernel of that name,
// and all share one body: call the lowering in Python, or else fall back.
#include "shim.h"

#include "coalesce.h"
#include "fallback.h"
#include "overrides.h"
#include "paddle/phi/backends/device_base.h"
#include "profiler.h"

namespace shim {

// A report that holds `marker` is of a value check that failed: see lowering/checks.py.
struct FailedCheck {
  std::string marker, reason;
  int code;
};
static auto &failed_checks = *new std::vector<FailedCheck>;

void fail(int code, const std::string &report) {
  std::string text = report;
  for (const FailedCheck &known : failed_checks) {
    if (code == common::OUT_OF_RANGE && report.find(known.marker) != report.npos) {
      code = known.code;
      text = known.reason;
    }
  }
  common::ErrorSummary summary(static_cast<common::ErrorCode>(code), text);
  throw common::enforce::EnforceNotMet(summary, "device-sdk", 0);
}

void check(dsdk_status status) {
  switch (status) {
    case DSDK_OK: return;
    case DSDK_OUT_OF_MEMORY: fail(common::RESOURCE_EXHAUSTED, host->failure());
    case DSDK_INDEX_ERROR: fail(common::OUT_OF_RANGE, host->failure());
    case DSDK_INVALID_ARGUMENT: fail(common::INVALID_ARGUMENT, host->failure());
    default: fail(common::UNAVAILABLE, host->failure());
  }
}

Card &card_at(int index) {
  is_paddles_thread();
  Card &card = cards.at(index);
  if (card.is_open) return card;
  if (closed || !hooks.open) fail(common::UNAVAILABLE, "the device is not ready, or is closed");
  Gil gil;
  Ref opened = invoke(hooks.open, ToPython()(index));
  PyObject *object;
  unsigned long long address;
  const char *name;
  if (!PyArg_ParseTuple(opened, "OKs", &object, &address, &name)) fail_as_python_did();
  if (card.is_open) return card;  // by another thread, meanwhile
  card.object = Py_NewRef(object);
  card.device = reinterpret_cast<bridge_device *>(address);
  card.first_stream = host->current_stream(card.device);
  card.name = name;
  card.is_open = true;
  return card;
}

int is_interrupted() {
  if (interruption || gettid() != getpid()) return interruption != nullptr;
  Gil gil;
  if (!PyErr_CheckSignals()) return false;
  PyObject *type, *error, *traceback;
  PyErr_Fetch(&type, &error, &traceback);
  PyErr_NormalizeException(&type, &error, &traceback);
  Interruption::keep(error);
  for (PyObject *each : {type, error, traceback}) Py_XDECREF(each);
  return true;
}

void *settled(const void *address, bool writes) {
  if (!Tape::current) return const_cast<void *>(address);
  Tape::current->settle(address, writes);
  return Tape::current->translated(address);
}

void tell_tracer(const char *method) {
  if (closed || !hooks.tracer) return;
  Gil gil;
  ask_tracer(method);
}

void collect_trace(void *collector) {
  if (closed || !hooks.tracer) return;
  Gil gil;
  add_records(collector);
}

void describe_card(int index, void *properties) {
  Card &card = card_at(index);
  bridge_memory memory;
  check(host->memory(card.device, &memory));
  phi::DeviceProp &result = *static_cast<phi::DeviceProp *>(properties);
  result.name = card.name;
  result.totalGlobalMem = memory.total_bytes;
}

void count_reserved(int card) {
  bridge_memory memory;
  if (host->memory(cards[card].device, &memory) != DSDK_OK) return;
  int64_t reserved = memory.reserved;
  count("Reserved", card, reserved - cards[card].reserved.exchange(reserved));
}

namespace {

// Takes Python's exception, as the code and the text that Paddle should raise.
std::pair<int, std::string> take_exception() {
  PyObject *type, *error, *traceback;
  PyErr_Fetch(&type, &error, &traceback);
  PyErr_NormalizeException(&type, &error, &traceback);
  PyObject *answer = error ? PyObject_CallOneArg(hooks.explain, error) : nullptr;
  int code = common::UNAVAILABLE;
  const char *text = "a kernel failed in Python";
  if (!answer || !PyArg_ParseTuple(answer, "is", &code, &text)) PyErr_Clear();
  std::pair<int, std::string> result(code, text);
  if (error && !PyErr_GivenExceptionMatches(type, PyExc_Exception)) Interruption::keep(error);
  for (PyObject *each : {type, error, traceback, answer}) Py_XDECREF(each);
  return result;
}

// One name and dtype.
struct Kernel {
  std::string name;
  phi::DataType dtype;
  Signature signature;
  phi::Kernel cpu;
  CpuCall::Mode mode = CpuCall::COPIES;
  bool is_sparse = false;
  PyObject *lowering = nullptr;
  PyObject *keywords = nullptr;    // the lowering's keyword-only parameters, if any
  std::atomic<uint64_t> calls{0};  // that the lowering has served
};
auto &kernels = *new std::deque<Kernel>, &foreign_kernels = *new std::deque<Kernel>;
auto &assignments = *new std::map<phi::DataType, Kernel *>;  // the kernels named assign

// The output of strided_copy, as the view that its attributes describe.
Ref target_of(const KernelCall &call, PyObject *device) {
  DenseTensor &out = *call.outputs[0][0];
  phi::DenseTensorMeta meta = out.meta();
  meta.dtype = call.inputs[0][0]->dtype();
  meta.dims = common::make_ddim(paddle::get<std::vector<int64_t>>(call.attributes[0]));
  meta.strides = common::make_ddim(paddle::get<std::vector<int64_t>>(call.attributes[1]));
  meta.offset = paddle::get<int64_t>(call.attributes[2]);
  out.set_meta(meta);
  if (out.numel() && !out.initialized()) {
    fail(common::INVALID_ARGUMENT, "strided_copy: the target has no memory");
  }
  return tensor_of(&out, device);
}

Ref outs_of(const Kernel &kernel, const KernelCall &call) {
  size_t index = 0;
  return tuple_of(call.outputs, [&](const Group &group) {
    return object_of(group, kernel.signature.outputs[index++], [](const DenseTensor *out) {
      return out ? expected_of(*out) : borrowed(Py_False);
    });
  });
}

Ref keyword_of(const Kernel &kernel, const KernelCall &call, PyObject *name, PyObject *device) {
  auto is = [&](const char *text) { return PyUnicode_CompareWithASCIIString(name, text) == 0; };
  if (is("device")) return borrowed(device);
  if (is("dtype")) return ToPython()(kernel.dtype);
  if (is("group")) return borrowed(group_of(*call.context));
  if (is("target")) return target_of(call, device);
  if (is("in_place")) {
    const DenseTensor &x = *call.inputs[0][0], &out = *call.outputs[0][0];
    return ToPython()(x.initialized() && out.initialized() && address_of(x) == address_of(out));
  }
  if (is("key")) return Ref(PyLong_FromUnsignedLongLong(call.context->GetGenerator()->Random64()));
  return outs_of(kernel, call);
}

// The inputs, with `convert` of each tensor, and then the attributes.
template <typename Convert>
auto arguments_of(const Kernel &kernel, const KernelCall &call, Convert convert) {
  paddle::small_vector<Ref, 24> owned;
  for (size_t i = 0; i < call.inputs.size(); i++) {
    owned.push_back(object_of(call.inputs[i], kernel.signature.inputs[i], convert));
  }
  for (const auto &attribute : call.attributes)
    owned.push_back(paddle::visit(ToPython(), attribute));
  return owned;
}

// The lowering's results, or a string that says why it declines.
Ref call_lowering(const Kernel &kernel, const KernelCall &call, PyObject *device) {
  auto owned =
      arguments_of(kernel, call, [&](const DenseTensor *x) { return tensor_of(x, device); });
  size_t positional = owned.size();
  for (Py_ssize_t i = 0; kernel.keywords && i < PyTuple_GET_SIZE(kernel.keywords); i++) {
    owned.push_back(keyword_of(kernel, call, PyTuple_GET_ITEM(kernel.keywords, i), device));
  }
  paddle::small_vector<PyObject *, 24> arguments(owned.begin(), owned.end());
  return Ref(PyObject_Vectorcall(kernel.lowering, arguments.data(), positional, kernel.keywords));
}

std::string text_of(const KernelCall &call) {
  std::string text;
  for (const Group &group : call.inputs) {
    for (const DenseTensor *x : group) {
      if (!x || !DenseTensor::classof(x)) continue;
      text += (text.empty() ? "" : ", ") + phi::DataTypeToString(x->dtype()) + "[";
      for (int i = 0; i < x->dims().size(); i++)
        text += (i ? "," : "") + std::to_string(x->dims()[i]);
      text += "]";
    }
  }
  return text;
}

// Runs the CPU's kernel without the GIL, if the fallback policy allows it.
void fall_back(const Kernel &kernel, const KernelCall &call, bridge_stream *stream,
               PyObject *device, PyObject *reason) {
  ToPython convert;
  Ref leave = invoke(hooks.fall_back, device, convert(kernel.name), convert(text_of(call)), reason);
  std::exception_ptr failure;
  PyThreadState *thread = PyEval_SaveThread();
  try {
    CpuCall(call, stream, kernel.mode).run(kernel.cpu);
  } catch (const std::exception &) {
    failure = std::current_exception();
  }
  PyEval_RestoreThread(thread);
  invoke(leave);
  if (failure) std::rethrow_exception(failure);
}

bool is_float8(phi::DataType dtype) {
  return dtype == phi::DataType::FLOAT8_E4M3FN || dtype == phi::DataType::FLOAT8_E5M2;
}

// Paddle has a name for each float8, but cannot read it.
phi::DataType dtype_named(const std::string &name) {
  for (auto dtype : {phi::DataType::FLOAT8_E4M3FN, phi::DataType::FLOAT8_E5M2}) {
    if (name == phi::DataTypeToString(dtype)) return dtype;
  }
  return phi::StringToDataType(name);
}

// Why no lowering can take the call, if that is so.
const char *obstacle_in(const KernelCall &call) {
  for (const Few<Group> *groups : {&call.inputs, &call.outputs}) {
    for (const Group &group : *groups) {
      for (const phi::TensorBase *x : group) {
        if (!x) continue;
        if (!DenseTensor::classof(x)) return "the device holds only dense tensors";
        if (is_float8(x->dtype())) return "the catalogue has no float8";
      }
    }
  }
  return nullptr;
}

[[noreturn]] void refuse_eagerly() {
  fail(common::UNIMPLEMENTED, "this device holds only dense tensors");
}

// Writes the call on this thread's tape, if there is one and the call can wait.
bool record(Kernel &kernel, const KernelCall &call) {
  if (closed || !Tape::current || !kernel.lowering || obstacle_in(call) || !Tape::can_take(call)) {
    return false;
  }
  PyObject *device = card_at(call.context->GetPlace().GetDeviceId()).object;
  std::shared_ptr<Step> step = step_of(&kernel, call, [&] {
    auto arguments = arguments_of(kernel, call, [&](const DenseTensor *x) {
      if (has_elements(x)) return expected_of(*x);
      return x ? invoke(hooks.absent, device, expected_of(*x)) : borrowed(Py_None);
    });
    ToPython convert;
    return invoke(hooks.step, device, convert(kernel.name), convert(kernel.dtype), kernel.lowering,
                  kernel.keywords ? kernel.keywords : Py_None,
                  tuple_of(arguments, [](const Ref &x) { return x; }), outs_of(kernel, call));
  });
  if (!step->object || !Tape::current->record(step, call, stream_of(*call.context))) return false;
  kernel.calls++;
  return true;
}

void run(Kernel &kernel, const KernelCall &call) {
  if (closed) fail(common::UNAVAILABLE, "the device is closed, since Python is exiting");
  for (const Group &group : call.inputs) {
    for (const phi::TensorBase *x : group) {
      bool needs_cpu = x && (kernel.is_sparse || !DenseTensor::classof(x));
      if (needs_cpu && x->initialized() && is_ours(x->place())) refuse_eagerly();
    }
  }
  Card &card = card_at(call.context->GetPlace().GetDeviceId());
  bridge_stream *stream = stream_of(*call.context);
  if (Tape::current && kernel.mode != CpuCall::SHARES) Tape::current->settle(call);
  OnStream scope(stream);
  if (DenseTensor *out = kernel.name == "strided_copy" ? call.outputs[0][0] : nullptr;
      out && out->initialized() && is_on_host(*out)) {
    auto ints = [&](int i) { return paddle::get<std::vector<int64_t>>(call.attributes[i]); };
    return StridedCopyOverride::to_target(*call.inputs[0][0], ints(0), ints(1),
                                          paddle::get<int64_t>(call.attributes[2]), out);
  }
  if (kernel.name == "coalesce_tensor") return Coalescing(call, stream).run();
  if (kernel.mode == CpuCall::SHARES) return CpuCall(call, stream, kernel.mode).run(kernel.cpu);
  Gil gil;
  const char *obstacle = obstacle_in(call);
  Ref results = obstacle          ? Ref(PyUnicode_FromString(obstacle))
                : kernel.lowering ? call_lowering(kernel, call, card.object)
                                  : Ref(PyUnicode_FromString("the bridge has no lowering for it"));
  if (PyUnicode_Check(static_cast<PyObject *>(results))) {
    return fall_back(kernel, call, stream, card.object, results);
  }
  deliver(call, results);
  kernel.calls++;
}

// How a program calls the kernel.
phi::KernelFn entry_of(Kernel &kernel) {
  return [&kernel](phi::KernelContext *context) {
    KernelCall call;
    read(call, kernel.signature, *context);
    if (!record(kernel, call)) run(kernel, call);
  };
}

// False if an argument is of a type that the shim cannot pass on.
bool read_signature(const phi::KernelArgsDef &defs, Signature &signature) {
  bool is_known = true;
  for (auto &def : defs.input_defs()) {
    is_known &= signature.inputs.emplace_back(kind_of(def)) != Kind::FOREIGN;
  }
  for (auto &def : defs.output_defs()) {
    is_known &= signature.outputs.emplace_back(kind_of(def)) != Kind::FOREIGN;
  }
  for (auto &def : defs.attribute_defs()) {
    is_known &= is_readable(signature.attributes.emplace_back(def.type_index));
  }
  return is_known;
}

// Where the CPU has none of that name, Paddle's for any custom device, which only gives a
// signature.
const phi::Kernel *cpu_kernel(const std::string &name, phi::DataType dtype) {
  const phi::KernelKeyMap &known = phi::KernelFactory::Instance().kernels().at(name);
  bool is_on_cpu = std::any_of(known.begin(), known.end(), [](const auto &each) {
    return each.first.backend() == phi::Backend::CPU;
  });
  phi::Backend backend = is_on_cpu ? phi::Backend::CPU : phi::Backend::CUSTOM;
  auto found = known.find({backend, phi::DataLayout::ALL_LAYOUT, dtype});
  return found == known.end() ? nullptr : &found->second;
}

// A device kernel for one that takes more than dense tensors. Without it, a program would choose
// the CPU's kernel by itself, where nothing counts or forbids it. Its results are said to be on the
// device, so that the kernels which read them are the device's too.
phi::Kernel foreign_kernel(const std::string &name, const phi::Kernel &cpu, phi::Backend backend) {
  Kernel &kernel = foreign_kernels.emplace_back();
  kernel.name = name;
  kernel.cpu = cpu;
  read_signature(cpu.args_def(), kernel.signature);
  phi::Kernel ours(entry_of(kernel), reinterpret_cast<void *>(refuse_eagerly));
  phi::KernelArgsDef &defs = *ours.mutable_args_def() = cpu.args_def();
  for (auto &def : defs.input_defs()) kernel.is_sparse |= is_sparse(def);
  for (auto &def : defs.output_defs()) {
    kernel.is_sparse |= is_sparse(def);
    def.backend = backend;
  }
  // A program moves a dense input to the CPU if asked, and eager mode does not. So `run` can refuse
  // eager mode a sparse tensor, whose later ops would be chosen by where it really is.
  for (auto &def : defs.input_defs()) {
    def.backend = kernel.is_sparse && kind_of(def) != Kind::FOREIGN ? phi::Backend::CPU : backend;
  }
  return ours;
}

}  // namespace

bool record_copy(const phi::DeviceContext &context, const DenseTensor &x, DenseTensor *out) {
  auto found = assignments.find(x.dtype());
  if (found == assignments.end() || !is_dense(*out)) return false;
  describe(*out, x.dtype(), x.dims());
  out->set_layout(x.layout());
  return record(*found->second, {&context, {{const_cast<DenseTensor *>(&x)}}, {{out}}, {}});
}

void fail_as_python_did() {
  auto [code, text] = take_exception();
  fail(code, text);
}

}  // namespace shim

using namespace shim;

extern "C" __attribute__((used)) void dsdk_paddle_enter(uint64_t tagged, uint64_t w0, uint64_t w1,
                                                        uint64_t w2, uint64_t w3, uint64_t w4,
#if defined(__aarch64__)
                                                        uint64_t w5, uint64_t w6,
#endif
                                                        double r0, double r1, double r2, double r3,
                                                        double r4, double r5, double r6, double r7,
                                                        ...) {
#if defined(__aarch64__)
  Registers registers{{w0, w1, w2, w3, w4, w5, w6}, {r0, r1, r2, r3, r4, r5, r6, r7}};
#else
  Registers registers{{w0, w1, w2, w3, w4}, {r0, r1, r2, r3, r4, r5, r6, r7}};
#endif
  Kernel &kernel = kernels[tagged >> STUB_SHIFT];
  KernelCall call;
  call.context = reinterpret_cast<phi::DeviceContext *>(tagged & ((1ull << STUB_SHIFT) - 1));
  va_start(registers.stack, r7);
  read(call, kernel.signature, registers);
  va_end(registers.stack);
  run(kernel, call);
}

// Takes the hooks, and installs the overrides. Returns (name, dtype, number of inputs and
// attributes, whether Paddle has a kernel for every custom device) for each CPU kernel that can be
// stood in for.
EXPORTED PyObject *dsdk_paddle_start(PyObject *given) try {
  Py_INCREF(given);
  if (!PyArg_ParseTuple(given, "OOOOOOOOOOOOOOOO", &hooks.dtype, &hooks.layout, &hooks.at,
                        &hooks.absent, &hooks.uploaded, &hooks.fit, &hooks.adopt, &hooks.store,
                        &hooks.fall_back, &hooks.explain, &hooks.convert, &hooks.step, &hooks.flush,
                        &hooks.forget, &hooks.tracer, &hooks.open)) {
    return nullptr;
  }
  install_overrides();
  Ref found(PyList_New(0));
  for (auto &[name, known] : phi::KernelFactory::Instance().kernels()) {
    for (auto &[key, cpu] : known) {
      Signature signature;
      if (&cpu != cpu_kernel(name, key.dtype()) || !read_signature(cpu.args_def(), signature) ||
          cpu.GetKernelRegisteredType() != phi::KernelRegisteredType::FUNCTION) {
        continue;
      }
      int count = signature.inputs.size() + signature.attributes.size();
      int is_served = known.count({phi::Backend::CUSTOM, key.layout(), key.dtype()});
      std::string dtype = phi::DataTypeToString(key.dtype());
      PyList_Append(found,
                    Ref(Py_BuildValue("ssii", name.c_str(), dtype.c_str(), count, is_served)));
    }
  }
  return Py_NewRef(found);
} catch (const std::exception &error) {
  return PyErr_Format(PyExc_RuntimeError, "%s", error.what());
}

// Registers a kernel with the signature that the CPU's has for the dtype `model`. `lowering` may be
// None. With `shares`, the CPU's kernel is given the device's own tensors.
EXPORTED PyObject *dsdk_paddle_add(const char *name, const char *dtype_name, const char *model,
                                   PyObject *lowering, PyObject *keywords, int takes_views,
                                   int shares) try {
  if (kernels.size() == STUB_COUNT) return PyErr_Format(PyExc_RuntimeError, "too many kernels");
  auto backend = phi::TransToPhiBackend(phi::CustomPlace(device_type, 0));
  phi::DataType dtype = dtype_named(dtype_name), like = dtype_named(model);
  const phi::Kernel cpu = *cpu_kernel(name, like);
  void *stub = dsdk_paddle_stubs + kernels.size() * STUB_BYTES;
  Kernel &kernel = kernels.emplace_back();
  kernel.name = name;
  kernel.dtype = dtype;
  read_signature(cpu.args_def(), kernel.signature);
  kernel.cpu = cpu;
  kernel.mode = shares ? CpuCall::SHARES : dtype == like ? CpuCall::COPIES : CpuCall::WIDENS;
  if (lowering != Py_None) kernel.lowering = Py_NewRef(lowering);
  if (kernel.name == "assign") assignments[dtype] = &kernel;
  if (PyTuple_GET_SIZE(keywords)) kernel.keywords = Py_NewRef(keywords);

  phi::Kernel ours(entry_of(kernel), stub);
  phi::KernelArgsDef &defs = *ours.mutable_args_def() = cpu.args_def();
  auto move = [&](phi::TensorArgDef &def) {
    if (def.backend == phi::Backend::CPU) def.backend = backend;
    if (def.dtype == like) def.dtype = dtype;
  };
  for (auto &def : defs.input_defs()) move(def);
  for (auto &def : defs.output_defs()) move(def);
  phi::KernelKeyMap &known = phi::KernelFactory::Instance().kernels()[name];
  known[{backend, phi::DataLayout::ALL_LAYOUT, dtype}] = ours;
  if (takes_views) known[{backend, phi::DataLayout::STRIDED, dtype}] = ours;
  Py_RETURN_NONE;
} catch (const std::exception &error) {
  return PyErr_Format(PyExc_RuntimeError, "%s: %s", name, error.what());
}

// Registers the kernels that take more than dense tensors, if `is_wanted(name)`.
EXPORTED PyObject *dsdk_paddle_add_foreign(PyObject *is_wanted) try {
  auto backend = phi::TransToPhiBackend(phi::CustomPlace(device_type, 0));
  for (auto &[name, known] : phi::KernelFactory::Instance().kernels()) {
    if (!PyObject_IsTrue(invoke(is_wanted, ToPython()(name)))) continue;
    for (auto &[key, cpu] : phi::KernelKeyMap(known)) {
      Signature signature;
      if (key.backend() != phi::Backend::CPU || read_signature(cpu.args_def(), signature) ||
          cpu.GetKernelRegisteredType() != phi::KernelRegisteredType::FUNCTION ||
          known.count({phi::Backend::CUSTOM, key.layout(), key.dtype()})) {
        continue;
      }
      known.emplace(phi::KernelKey(backend, key.layout(), key.dtype()),
                    foreign_kernel(name, cpu, backend));
    }
  }
  Py_RETURN_NONE;
} catch (const std::exception &error) {
  return PyErr_Format(PyExc_RuntimeError, "%s", error.what());
}

EXPORTED void dsdk_paddle_add_check(const char *marker, const char *reason, int code) {
  failed_checks.push_back({marker, reason, code});
}

EXPORTED int dsdk_paddle_is_alive(int64_t serial) { return Adopted::is_alive(serial); }

// (name, calls) for each kernel whose lowering has run.
EXPORTED PyObject *dsdk_paddle_counts() {
  PyObject *counts = PyList_New(0);
  for (const Kernel &kernel : kernels) {
    if (!counts || !kernel.calls) continue;
    PyObject *pair = Py_BuildValue("sK", kernel.name.c_str(), kernel.calls.load());
    if (!pair || PyList_Append(counts, pair) < 0) Py_CLEAR(counts);
    Py_XDECREF(pair);
  }
  return counts;
}
