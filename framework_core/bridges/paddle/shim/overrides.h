// What Paddle must do differently for this device. Each override passes any other place on.
#pragma once

#include "fallback.h"
#include "interpose.h"
#include "paddle/phi/backends/context_pool.h"
#include "recording.h"

namespace shim {

// False if this thread's tape cannot take it.
bool record_copy(const phi::DeviceContext &context, const DenseTensor &x, DenseTensor *out);

inline DenseTensor downloaded(const DenseTensor &x) {
  auto &contexts = phi::DeviceContextPool::Instance();
  DenseTensor dense = is_dense(x) ? x : paddle::experimental::Trans2Contiguous(x), copy;
  describe(copy, x.dtype(), x.dims());
  void *data = contexts.Get(phi::CPUPlace())->Alloc(&copy, x.dtype());
  void *source = settled(address_of(dense), false);
  check(host->download(stream_of(*contexts.Get(x.place())), data, source, bytes_of(x)));
  return copy;
}

// Paddle keeps an allocator for each place, and another for each stream. Ours serves as all.
struct AllocatorOverride {
  using Slot = std::shared_ptr<paddle::memory::allocation::Allocator>;
  static inline auto &ours = *new std::vector<Slot>;
  static inline const Slot &(*by_size)(void *, const phi::Place &, size_t);
  static inline const Slot &(*by_stream)(void *, const phi::Place &, void *, bool);

  static const Slot &for_size(void *facade, const phi::Place &place, size_t bytes) {
    return bytes && is_ours(place) ? ours[place.GetDeviceId()] : by_size(facade, place, bytes);
  }
  static const Slot &for_stream(void *facade, const phi::Place &place, void *stream, bool creates) {
    return is_ours(place) ? ours[place.GetDeviceId()] : by_stream(facade, place, stream, creates);
  }

  static void install(const Library &phi) {
    for (size_t i = 0; i < cards.size(); i++) {
      ours.emplace_back(new Allocator(phi::CustomPlace(device_type, i)));
    }
    phi.interpose(
        "_ZN6paddle6memory10allocation22AllocatorFacadePrivate12GetAllocator"
        "ERKN3phi5PlaceEm",
        for_size, by_size);
    phi.interpose(
        "_ZN6paddle6memory10allocation22AllocatorFacadePrivate12GetAllocator"
        "ERKN3phi11CustomPlaceEPvb",
        for_stream, by_stream);
  }
};

// A program runs on its caller's thread, whose fallback policy and line of source then hold. The
// device's stream would put the kernels in order anyway.
template <typename... Arguments>
struct InterpreterOverride {
  static inline void (*in_order)(void *, Arguments...), (*on_workers)(void *, Arguments...);
  static inline const phi::Place &(*place_of)(const void *);

  static void run(void *interpreter, Arguments... arguments) {
    (is_ours(place_of(interpreter)) ? in_order : on_workers)(interpreter, arguments...);
  }

  static void install(const Library &paddle, const std::string &type, const char *parallel,
                      const char *serial) {
    std::string scope = "6paddle9framework" + type;
    paddle.find(("_ZNK" + scope + "8GetPlaceEv").c_str(), place_of);
    paddle.find(("_ZN" + scope + serial).c_str(), in_order);
    paddle.interpose(("_ZN" + scope + parallel).c_str(), run, on_workers);
  }
};

// A program's kernels are recorded, and have run by the time that it returns.
struct RecordingOverride {
  using Interpreter = InterpreterOverride<>;
  static inline void (*interpret)(void *), (*destroy)(void *);

  static void run(void *interpreter) {
    const phi::Place &place = Interpreter::place_of(interpreter);
    if (!is_ours(place)) return interpret(interpreter);
    Tape tape(interpreter);
    try {
      interpret(interpreter);
    } catch (const std::exception &) {
      tape.flush();  // the kernels before the one that failed have their effects
      throw;
    }
    tape.flush();
    phi::DeviceContextPool::Instance().Get(place)->Wait();
  }

  static void forget(void *interpreter) {
    if (!closed && is_ours(Interpreter::place_of(interpreter))) {
      Gil gil;
      PyObject *type, *error, *traceback;  // Python frees objects while it unwinds, too
      PyErr_Fetch(&type, &error, &traceback);
      PyObject *program = PyLong_FromVoidPtr(interpreter);
      Py_XDECREF(program ? PyObject_CallOneArg(hooks.forget, program) : nullptr);
      Py_XDECREF(program);
      PyErr_Restore(type, error, traceback);
    }
    destroy(interpreter);
  }

  static void install(const Library &paddle) {
    paddle.interpose("_ZN6paddle9framework14PirInterpreter12TraceRunImplEv", run, interpret);
    paddle.interpose("_ZN6paddle9framework14PirInterpreterD1Ev", forget, destroy);
    Interpreter::in_order = run;
  }
};

// Paddle's own kernels for any device, such as reshape, copy a tensor with this function. A copy
// within the device is recorded as the kernel `assign`, so that it does not cut the graph.
template <typename Context>
struct CopyOverride {
  static inline void (*at_once)(const Context &, const DenseTensor &, phi::Place, bool,
                                DenseTensor *);

  static void run(const Context &context, const DenseTensor &x, phi::Place place, bool waits,
                  DenseTensor *out) {
    bool may_wait = Tape::current && has_elements(&x) && is_ours(place) && x.place() == place &&
                    context.GetPlace() == place && x.lod().empty() && x.Holder() != out->Holder();
    if (!may_wait || !record_copy(context, x, out)) at_once(context, x, place, waits, out);
  }

  static void install(const Library &phi, const std::string &type) {
    std::string symbol = "_ZN3phi4CopyINS_" + type + "EEEvRKT_RKNS_11DenseTensorENS_5PlaceEbPS5_";
    phi.interpose(symbol.c_str(), run, at_once);
  }
};

// A tape must see at once that a tensor is dead. Paddle's collector for a custom device frees it
// later, on another thread, and that for an XPU does not. The host keeps memory that is in use.
struct CollectorOverride {
  using Collector = std::unique_ptr<char>;  // only passed on
  static inline Collector (*create)(const phi::Place &, const void *);

  static Collector run(const phi::Place &place, const void *instructions) {
    return create(is_ours(place) ? phi::XPUPlace(0) : place, instructions);
  }

  static void install(const Library &paddle) {
    paddle.interpose(
        "_ZN6paddle9framework37CreateInterpreterCoreGarbageCollectorERKN3phi5PlaceERKSt6vectorI"
        "St10unique_ptrINS0_15InstructionBaseESt14default_deleteIS7_EESaISA_EE",
        run, create);
  }
};

// The memory that a predictor allocates while it is made holds its parameters. It joins the threads
// that upload them, which may need the GIL for a plugin in Python, and `clone` holds that.
struct PredictorOverride {
  static inline bool (*initialize)(void *, const void *, const void *);

  struct Loading {
    PyThreadState *thread = PyGILState_Check() ? PyEval_SaveThread() : nullptr;
    Loading() { Adopted::loading++, Adopted::loading_here++; }
    ~Loading() {
      Adopted::loading--, Adopted::loading_here--;
      if (thread) PyEval_RestoreThread(thread);
    }
  };

  static bool run(void *predictor, const void *scope, const void *program) {
    Loading loading;
    return initialize(predictor, scope, program);
  }

  static void install(const Library &paddle) {
    paddle.interpose(
        "_ZN6paddle17AnalysisPredictor4InitERKSt10shared_ptrINS_9framework5ScopeEERKS1_INS2_"
        "11ProgramDescEE",
        run, initialize);
  }
};

// FLAGS_check_nan_inf reads a tensor of any custom device as if it were in the CPU's memory.
struct NanCheckOverride {
  using Text = const std::string &;
  static inline void (*on_cpu)(Text, Text, const DenseTensor &, const phi::Place &);

  static void run(Text op, Text name, const DenseTensor &x, const phi::Place &place) {
    if (!x.initialized() || !is_ours(x.place())) return on_cpu(op, name, x, place);
    if (x.numel()) on_cpu(op, name, downloaded(x), place);
  }

  static void install(const Library &paddle) {
    paddle.interpose(
        "_ZN6paddle9framework7details12tensor_checkIN3phi10CPUContextEEEvRKNSt7__cxx11"
        "12basic_stringIcSt11char_traitsIcESaIcEEESC_RKNS3_11DenseTensorERKNS3_5PlaceE",
        run, on_cpu);
  }
};

// Paddle copies to or from a view with the kernel of one side, which then reads the other's memory
// as its own. That is right here only if the kernel is the target's.
struct StridedCopyOverride {
  using Ints = const std::vector<int64_t> &;
  using Function = void(const phi::DeviceContext &, const DenseTensor &, Ints, Ints, int64_t,
                        DenseTensor *);
  static constexpr size_t DTYPES = 24;  // the CPU has a function for each
  static inline Function *on_cpu[DTYPES];

  static Function *kernel_of(const phi::Place &place, phi::DataType dtype) {
    phi::KernelKey key(phi::TransToPhiBackend(place), phi::DataLayout::ALL_LAYOUT, dtype);
    const phi::Kernel &kernel = phi::KernelFactory::Instance().SelectKernel("strided_copy", key);
    if (!kernel.IsValid()) fail(common::UNIMPLEMENTED, "a view of this dtype cannot be copied");
    return kernel.GetVariadicKernelFn<Function *>();
  }

  static void to_target(const DenseTensor &x, Ints dims, Ints strides, int64_t offset,
                        DenseTensor *out) {
    bool is_download = is_on_host(*out) && x.initialized() && is_ours(x.place());
    kernel_of(out->place(), x.dtype())(*phi::DeviceContextPool::Instance().Get(out->place()),
                                       is_download ? downloaded(x) : x, dims, strides, offset, out);
  }

  template <size_t I>
  static void run(const phi::DeviceContext &context, const DenseTensor &x, Ints dims, Ints strides,
                  int64_t offset, DenseTensor *out) {
    if (x.initialized() && out->initialized() && (is_ours(x.place()) || is_ours(out->place()))) {
      return to_target(x, dims, strides, offset, out);
    }
    on_cpu[I](context, x, dims, strides, offset, out);
  }

  template <size_t... I>
  static void install(const Library &phi, const Library &paddle, std::index_sequence<I...>) {
    const char *prefix = "_ZN3phi17StridedCopyKernelI";
    std::array<Function *, DTYPES> ours = {run<I>...};
    Library::Slots paddles = paddle.slots(prefix);
    size_t i = 0;
    for (auto &[symbol, slot] : phi.slots(prefix)) {
      phi.interpose(symbol.c_str(), ours.at(i), on_cpu[i]);
      if (paddles.count(symbol)) paddle.interpose(symbol.c_str(), ours[i], on_cpu[i]);
      i++;
    }
  }
};

// Raises the interruption in place of the error that ended an eager call. After any other call,
// Python raises it at its next instruction.
struct Interruption {
  static inline void (*translate)(std::exception_ptr);

  static int raise(void * = nullptr) {
    PyObject *error = std::exchange(interruption, nullptr);
    if (!error) return 0;
    PyErr_SetObject(reinterpret_cast<PyObject *>(Py_TYPE(error)), error);
    Py_DECREF(error);
    return -1;
  }

  // Only the main thread runs signal handlers and pending calls.
  static void keep(PyObject *error) {
    if (interruption || gettid() != getpid() || Py_AddPendingCall(raise, nullptr)) return;
    interruption = Py_NewRef(error);
  }

  static void run(std::exception_ptr failure) {
    if (!raise()) translate(failure);
  }

  static void install(const Library &paddle) {
    paddle.interpose(
        "_ZN6paddle6pybind22ThrowExceptionToPythonENSt15__exception_ptr13exception_ptrE", run,
        translate);
  }
};

// Some of the CPU's samplers ask for the CPU's generator by name, and not for their context's.
struct GeneratorOverride {
  using Shared = std::shared_ptr<phi::Generator>;
  static inline const Shared &(*usual)();

  static const Shared &run() { return CpuCall::generator ? CpuCall::generator : usual(); }

  static void install(const Library &phi) {
    phi.interpose("_ZN3phi19DefaultCPUGeneratorEv", run, usual);
  }
};

inline void install_overrides() {
  Library paddle("libpaddle.so"), phi("libphi_core.so");
  AllocatorOverride::install(phi);
  StridedCopyOverride::install(phi, paddle,
                               std::make_index_sequence<StridedCopyOverride::DTYPES>());
  InterpreterOverride<>::install(paddle, "14PirInterpreter", "18MultiThreadRunImplEv",
                                 "12TraceRunImplEv");
  InterpreterOverride<const void *>::install(
      paddle, "18ProgramInterpreter",
      "22ExecuteInstructionListERKSt6vectorINS0_11InstructionESaIS3_EE",
      "20TraceInstructionListERKSt6vectorINS0_11InstructionESaIS3_EE");
  if (hooks.flush != Py_None) {
    RecordingOverride::install(paddle);
    CopyOverride<phi::CustomContext>::install(phi, "13CustomContext");
    CopyOverride<phi::DeviceContext>::install(phi, "13DeviceContext");
    CollectorOverride::install(paddle);
  }
  PredictorOverride::install(paddle);
  NanCheckOverride::install(paddle);
  Interruption::install(paddle);
  GeneratorOverride::install(phi);
}

}  // namespace shim
