// Registers the device's kernels. Each takes its signature from Paddle's CPU kernel of that name,
// and all share one body: call the row in Python, or else fall back.
#include "shim.h"

#include "fallback.h"

// Its header includes glog's, which the wheel lacks.
namespace paddle::memory {
void DeviceMemoryStatUpdate(const std::string &statistic, int card, int64_t increment);
}

namespace shim {

void fail(int code, const std::string &text) {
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

void count(const char *statistic, int card, int64_t bytes) {
  constexpr int COUNTED = 16;  // Paddle has no statistics for further cards
  if (card < COUNTED) paddle::memory::DeviceMemoryStatUpdate(statistic, card, bytes);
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
  bool is_interrupt = PyErr_GivenExceptionMatches(type, PyExc_KeyboardInterrupt);
  for (PyObject *each : {type, error, traceback, answer}) Py_XDECREF(each);
  if (is_interrupt) PyErr_SetInterrupt();  // Paddle cannot carry it, so it is raised afresh
  return result;
}

// One name and dtype.
struct Kernel {
  std::string name;
  phi::DataType dtype;
  Signature signature;
  phi::Kernel cpu;  // not valid if Paddle has none for the dtype
  PyObject *row = nullptr;
  PyObject *keywords = nullptr;  // the row's keyword-only parameters, if any
  uint64_t calls = 0;            // that the row has served
};
auto &kernels = *new std::deque<Kernel>;

class OnStream {
 public:
  explicit OnStream(bridge_stream *stream) : stream_(stream) { check(host->push_stream(stream)); }
  ~OnStream() { host->pop_stream(stream_); }

 private:
  bridge_stream *stream_;
};

// The output of strided_copy, as the view that its attributes describe.
Ref target_of(const Call &call, PyObject *device) {
  DenseTensor &out = *call.outputs[0][0];
  phi::DenseTensorMeta meta = out.meta();
  meta.dtype = call.inputs[0][0]->dtype();
  meta.dims = common::make_ddim(paddle::get<std::vector<int64_t>>(call.attributes[0]));
  meta.strides = common::make_ddim(paddle::get<std::vector<int64_t>>(call.attributes[1]));
  meta.offset = paddle::get<int64_t>(call.attributes[2]);
  out.set_meta(meta);
  if (out.numel() && (!out.initialized() || is_on_host(out))) {
    fail(common::UNIMPLEMENTED, "strided_copy: the target is not on the device");
  }
  return tensor_of(&out, device);
}

Ref keyword_of(const Kernel &kernel, const Call &call, PyObject *name, PyObject *device) {
  auto is = [&](const char *text) { return PyUnicode_CompareWithASCIIString(name, text) == 0; };
  if (is("device")) return borrowed(device);
  if (is("dtype")) return ToPython()(kernel.dtype);
  if (is("target")) return target_of(call, device);
  if (is("in_place")) {
    const DenseTensor &x = *call.inputs[0][0], &out = *call.outputs[0][0];
    return ToPython()(x.initialized() && out.initialized() && address_of(x) == address_of(out));
  }
  if (is("key")) return Ref(PyLong_FromUnsignedLongLong(call.context->GetGenerator()->Random64()));
  size_t index = 0;
  return tuple_of(call.outputs, [&](const Group &group) {
    return object_of(group, kernel.signature.outputs[index++], [](const DenseTensor *out) {
      return out ? expected_of(*out) : borrowed(Py_False);
    });
  });
}

// The row's results, or a string that says why it declines.
Ref call_row(const Kernel &kernel, const Call &call, PyObject *device) {
  paddle::small_vector<Ref, 24> owned;
  for (size_t i = 0; i < call.inputs.size(); i++) {
    owned.push_back(object_of(call.inputs[i], kernel.signature.inputs[i],
                              [&](const DenseTensor *x) { return tensor_of(x, device); }));
  }
  for (const auto &attribute : call.attributes)
    owned.push_back(paddle::visit(ToPython(), attribute));
  size_t positional = owned.size();
  for (Py_ssize_t i = 0; kernel.keywords && i < PyTuple_GET_SIZE(kernel.keywords); i++) {
    owned.push_back(keyword_of(kernel, call, PyTuple_GET_ITEM(kernel.keywords, i), device));
  }
  paddle::small_vector<PyObject *, 24> arguments(owned.begin(), owned.end());
  return Ref(PyObject_Vectorcall(kernel.row, arguments.data(), positional, kernel.keywords));
}

std::string text_of(const Call &call) {
  std::string text;
  for (const Group &group : call.inputs) {
    for (const DenseTensor *x : group) {
      if (!x) continue;
      text += (text.empty() ? "" : ", ") + phi::DataTypeToString(x->dtype()) + "[";
      for (int i = 0; i < x->dims().size(); i++)
        text += (i ? "," : "") + std::to_string(x->dims()[i]);
      text += "]";
    }
  }
  return text;
}

// Runs `on_cpu` without the GIL, if the fallback policy allows it.
template <typename Body>
void fall_back(const std::string &name, const std::string &operands, PyObject *device,
               PyObject *reason, bool is_possible, Body on_cpu) {
  ToPython convert;
  Ref leave = invoke(hooks.fall_back, device, convert(name), convert(operands), reason,
                     convert(is_possible));
  std::exception_ptr failure;
  PyThreadState *thread = PyEval_SaveThread();
  try {
    on_cpu();
  } catch (const std::exception &) {
    failure = std::current_exception();
  }
  PyEval_RestoreThread(thread);
  invoke(leave);
  if (failure) std::rethrow_exception(failure);
}

void run(Kernel &kernel, const Call &call) {
  if (closed) fail(common::UNAVAILABLE, "the device is closed, since Python is exiting");
  for (const Group &group : call.inputs) {
    for (const phi::TensorBase *x : group) {
      if (x && !DenseTensor::classof(x)) {
        fail(common::UNIMPLEMENTED, kernel.name + " takes only dense tensors on this device");
      }
    }
  }
  Card &card = cards.at(call.context->GetPlace().GetDeviceId());
  void *raw = static_cast<const phi::CustomContext *>(call.context)->stream();
  bridge_stream *stream = raw ? static_cast<bridge_stream *>(raw) : card.first_stream;
  OnStream scope(stream);
  Gil gil;
  Ref results = kernel.row ? call_row(kernel, call, card.object) : borrowed(Py_None);
  if (!kernel.row || PyUnicode_Check(static_cast<PyObject *>(results))) {
    return fall_back(kernel.name, text_of(call), card.object, results, kernel.cpu.IsValid(),
                     [&] { CpuCall(call, stream).run(kernel.cpu); });
  }
  deliver(call, results);
  kernel.calls++;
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

const phi::Kernel *cpu_kernel(const std::string &name, phi::DataType dtype) {
  const phi::KernelKeyMap &known = phi::KernelFactory::Instance().kernels().at(name);
  auto found = known.find({phi::Backend::CPU, phi::DataLayout::ALL_LAYOUT, dtype});
  return found == known.end() ? nullptr : &found->second;
}

[[noreturn]] void refuse_eagerly() {
  fail(common::UNIMPLEMENTED, "this device holds only dense tensors");
}

// A device kernel that is the CPU's, and asks Paddle for its tensors there. Without one, a program
// would choose the CPU's kernel by itself, where nothing counts or forbids it.
phi::Kernel kept_on_cpu(const std::string &name, const phi::Kernel &cpu) {
  auto in_program = [name, cpu](phi::KernelContext *context) {
    if (closed) fail(common::UNAVAILABLE, "the device is closed, since Python is exiting");
    for (size_t i = 0; i < context->InputsSize(); i++) {  // eager mode moves none to the CPU
      const phi::TensorBase *x = context->MutableInputAt(i);
      if (x && x->initialized() && phi::is_custom_place(x->place())) refuse_eagerly();
    }
    phi::Place place = context->GetDeviceContext<phi::DeviceContext>().GetPlace();
    phi::KernelContext there = *context;
    there.SetDeviceContext(phi::DeviceContextPool::Instance().Get(phi::CPUPlace()));
    Gil gil;
    Ref reason = ToPython()(std::string("the device holds only dense tensors"));
    fall_back(name, "...", cards.at(place.GetDeviceId()).object, reason, true,
              [&] { cpu(&there); });
  };
  phi::Kernel ours(in_program, reinterpret_cast<void *>(refuse_eagerly));
  phi::KernelArgsDef &defs = *ours.mutable_args_def() = cpu.args_def();
  for (auto &def : defs.input_defs()) def.backend = phi::Backend::CPU;
  for (auto &def : defs.output_defs()) def.backend = phi::Backend::CPU;
  return ours;
}

}  // namespace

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
  Call call;
  call.context = reinterpret_cast<phi::DeviceContext *>(tagged & ((1ull << STUB_SHIFT) - 1));
  va_start(registers.stack, r7);
  read(call, kernel.signature, registers);
  va_end(registers.stack);
  run(kernel, call);
}

// Takes the hooks, and takes over allocation. Returns (name, dtype, number of inputs and
// attributes, whether Paddle has a kernel for every custom device) for each CPU kernel that can be
// stood in for.
EXPORTED PyObject *dsdk_paddle_start(const char *device_type, PyObject *given) try {
  Py_INCREF(given);
  if (!PyArg_ParseTuple(given, "OOOOOOOOOO", &hooks.dtype, &hooks.layout, &hooks.at, &hooks.absent,
                        &hooks.uploaded, &hooks.fit, &hooks.adopt, &hooks.store, &hooks.fall_back,
                        &hooks.explain)) {
    return nullptr;
  }
  for (size_t i = 0; i < cards.size(); i++) Allocator::install(phi::CustomPlace(device_type, i));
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

// Registers a kernel with the signature that the CPU's has for the dtype `model`. `row` may be
// None.
EXPORTED PyObject *dsdk_paddle_add(const char *device_type, const char *name,
                                   const char *dtype_name, const char *model, PyObject *row,
                                   PyObject *keywords, int takes_views) try {
  if (kernels.size() == STUB_COUNT) return PyErr_Format(PyExc_RuntimeError, "too many kernels");
  auto backend = phi::TransToPhiBackend(phi::CustomPlace(device_type, 0));
  phi::DataType dtype = phi::StringToDataType(dtype_name), like = phi::StringToDataType(model);
  const phi::Kernel cpu = *cpu_kernel(name, like);
  void *stub = dsdk_paddle_stubs + kernels.size() * STUB_BYTES;
  Kernel &kernel = kernels.emplace_back();
  kernel.name = name;
  kernel.dtype = dtype;
  read_signature(cpu.args_def(), kernel.signature);
  if (dtype == like) kernel.cpu = cpu;
  if (row != Py_None) kernel.row = Py_NewRef(row);
  if (PyTuple_GET_SIZE(keywords)) kernel.keywords = Py_NewRef(keywords);

  auto in_program = [&kernel](phi::KernelContext *context) {
    Call call;
    read(call, kernel.signature, *context);
    run(kernel, call);
  };
  phi::Kernel ours(in_program, stub);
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
EXPORTED PyObject *dsdk_paddle_add_foreign(const char *device_type, PyObject *is_wanted) try {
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
      known.emplace(phi::KernelKey(backend, key.layout(), key.dtype()), kept_on_cpu(name, cpu));
    }
  }
  Py_RETURN_NONE;
} catch (const std::exception &error) {
  return PyErr_Format(PyExc_RuntimeError, "%s", error.what());
}

// (name, calls) for each kernel whose row has run.
EXPORTED PyObject *dsdk_paddle_counts() {
  PyObject *counts = PyList_New(0);
  for (const Kernel &kernel : kernels) {
    if (!counts || !kernel.calls) continue;
    PyObject *pair = Py_BuildValue("sK", kernel.name.c_str(), kernel.calls);
    if (!pair || PyList_Append(counts, pair) < 0) Py_CLEAR(counts);
    Py_XDECREF(pair);
  }
  return counts;
}
