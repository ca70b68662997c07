/* The shim's kernels in PyTorch's dispatcher, and the way through it to Python. */
#include <ATen/core/dispatch/Dispatcher.h>
#include <ATen/detail/PrivateUse1HooksInterface.h>
#include <ATen/native/transformers/attention.h>
#include <ATen/ops/as_strided_native.h>
#include <ATen/ops/view_native.h>

#include "shim.h"

namespace shim {

/* Straight to the op's kernel in Python, past whatever traces the caller. */
static c10::Stack call_op(const char *name, c10::Stack arguments) {
  c10::Dispatcher::singleton()
      .findSchemaOrThrow((std::string("device_sdk::") + name).c_str(), "")
      .redispatchBoxed(c10::DispatchKeySet(c10::DispatchKey::CPU), &arguments);
  return arguments;
}

int64_t call_python(const char *hook, int64_t argument) {
  return call_op(hook, {argument})[0].toInt();
}

}  // namespace shim

#include "replays.h"

namespace shim {
namespace {

using at::IntArrayRef, at::Tensor, c10::IValue, c10::KernelFunction, std::optional;

void add(const std::string &op, KernelFunction kernel,
         c10::DispatchKey key = c10::DispatchKey::PrivateUse1) {
  size_t dot = std::min(op.find('.'), op.size());
  c10::OperatorName name(op.substr(0, dot), op.substr(std::min(dot + 1, op.size())));
  new c10::RegistrationHandleRAII(c10::Dispatcher::singleton().registerImpl(
      name, key, std::move(kernel), std::nullopt, nullptr, "device-sdk's shim"));
}

/* A kernel with C++ arguments is the quickest to call, but slow to compile. So most kernels are
 * functions from the arguments as they lie on the stack to the one result, if there is any. */
struct OnStack final : c10::OperatorKernel {
  using Function = IValue (*)(const IValue *arguments);
  Function function;

  explicit OnStack(Function given) : function(given) {}
  void operator()(const c10::OperatorHandle &op, c10::DispatchKeySet, c10::Stack *stack) const {
    auto first = stack->end() - std::ssize(op.schema().arguments());
    IValue result = function(&*first);
    stack->erase(first, stack->end());
    if (!op.schema().returns().empty()) stack->push_back(std::move(result));
  }
};

KernelFunction boxed(OnStack::Function function) {
  return KernelFunction::makeFromBoxedKernel(
      c10::BoxedKernel::makeFromFunctor(std::make_unique<OnStack>(function)));
}

std::vector<int64_t> integers(const IValue &list) {
  std::vector<int64_t> found;
  for (const IValue &item : list.toListRef()) found.push_back(item.toInt());
  return found;
}

/* For the ops whose CPU kernels read no element. */
void as_on_cpu(const c10::OperatorHandle &op, c10::Stack *stack) {
  op.callBoxedForDispatchKey(c10::DispatchKey::CPU, *stack);
}

Tensor empty(IntArrayRef size, optional<c10::ScalarType> dtype, optional<c10::Layout>,
             optional<c10::Device> device, optional<bool> pin, optional<c10::MemoryFormat> format) {
  return allocate_tensor(size, nullptr, dtype, device, pin, format);
}

Tensor empty_strided(IntArrayRef size, IntArrayRef stride, optional<c10::ScalarType> dtype,
                     optional<c10::Layout>, optional<c10::Device> device, optional<bool> pin) {
  return allocate_tensor(size, &stride, dtype, device, pin, {});
}

int64_t attention_backend(const Tensor &query, const Tensor &key, const Tensor &value,
                          const optional<Tensor> &mask, double dropout, bool causal,
                          optional<double>, bool grouped) {
  return choose_attention(query, key, value, mask ? &*mask : nullptr, dropout, causal, grouped);
}

IValue boxed_resize(const IValue *x) {
  resize_(x[0].toTensor(), integers(x[1]),
          x[2].isNone() ? std::nullopt : optional(x[2].toMemoryFormat()));
  return x[0];
}

IValue boxed_set_view(const IValue *x) {
  set_view(x[0].toTensor(), x[1].toStorage(), x[2].toInt(), integers(x[3]), integers(x[4]));
  return x[0];
}

IValue boxed_set_nothing(const IValue *x) {
  set_nothing(x[0].toTensor());
  return x[0];
}

IValue boxed_adopt(const IValue *x) {
  return Tensor(adopt(reinterpret_cast<void *>(x[0].toInt()), x[1].toInt(), x[2].toInt(),
                      c10::scalarTypeToTypeMeta(x[3].toScalarType()), x[4].toInt(), integers(x[5]),
                      integers(x[6])));
}

IValue default_generator(const IValue *x) {
  return at::detail::getPrivateUse1Hooks().getDefaultGenerator(x[0].toInt());
}

IValue replay(const IValue *x) {
  add(x[0].toStringRef(), KernelFunction::makeFromBoxedFunction<replaying>());
  return {};
}

}  // namespace

void register_kernels() {
  /* native.py defines these three. */
  constexpr auto anywhere = c10::DispatchKey::CompositeImplicitAutograd;
  add("device_sdk::adopt", boxed(boxed_adopt), anywhere);
  add("device_sdk::default_generator", boxed(default_generator), anywhere);
  add("device_sdk::replay", boxed(replay), anywhere);

  add("aten::empty.memory_format", KernelFunction::makeFromUnboxedRuntimeFunction(empty));
  add("aten::empty_strided", KernelFunction::makeFromUnboxedRuntimeFunction(empty_strided));
  add("aten::view", KernelFunction::makeFromUnboxedRuntimeFunction(at::native::view));
  add("aten::as_strided",
      KernelFunction::makeFromUnboxedRuntimeFunction(at::native::as_strided_tensorimpl));
  add("aten::resize_", boxed(boxed_resize));
  add("aten::set_", boxed(boxed_set_nothing));
  add("aten::set_.source_Storage_storage_offset", boxed(boxed_set_view));
  /* The host knows which streams use an allocation. */
  add("aten::record_stream", boxed([](const IValue *) { return IValue(); }));
  for (const char *op : {"set_.source_Storage", "set_.source_Tensor", "is_set_to", "_reshape_alias",
                         "unfold", "view_as_real", "view_as_complex"}) {
    add(std::string("aten::") + op, KernelFunction::makeFromBoxedFunction<as_on_cpu>());
  }
  at::native::_fused_sdp_choice_stub.set_privateuse1_dispatch_ptr(attention_backend);
}

}  // namespace shim
