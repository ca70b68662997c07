/* Keeps Python out of the calls that repeat.
 *
 * A kernel in Python does the same ops whenever its tensors have the same layouts and its other
 * arguments the same values. So a call that has come often is recorded, and from then on the host's
 * program is launched from here. Anything unusual goes to Python, as every first call does. */
#include <ATen/core/dispatch/Dispatcher.h>
#include <c10/core/DefaultDtype.h>

#include <cstring>

#include "shim.h"

namespace shim {
namespace {

/* Where kernels.py registers those kernels. No tensor has this key. */
constexpr c10::DispatchKey PYTHON_KERNEL = c10::DispatchKey::PrivateUse3;
constexpr size_t MAX_TENSORS = 12, KEY_WORDS = 192;

/* One call's key, whose first word stands for the op, and its tensors on the device. */
struct Call {
  int64_t words[KEY_WORDS];
  size_t length = 0, count = 0;
  c10::TensorImpl *tensors[MAX_TENSORS];
  const char *storages[MAX_TENSORS];
  const void *addresses[MAX_TENSORS];

  bool put(const void *data, size_t bytes) {
    size_t more = (bytes + 7) / 8;
    if (length + 1 + more > KEY_WORDS) return false;
    words[length++] = static_cast<int64_t>(bytes);
    if (more) words[length + more - 1] = 0;
    if (more) std::memcpy(words + length, data, bytes);
    length += more;
    return true;
  }

  bool put(int64_t word) {
    if (length == KEY_WORDS) return false;
    words[length++] = word;
    return true;
  }

  bool put(c10::TensorImpl *x) {
    if (x == c10::UndefinedTensorImpl::singleton()) return put(-1);
    if (x->is_conj() || x->is_neg() || !x->has_storage() || !x->numel()) return false;
    auto item = static_cast<int64_t>(x->itemsize());
    int64_t kind = static_cast<int64_t>(x->dtype().toScalarType()) << 1 | x->is_wrapped_number();
    c10::Device device = x->device();
    if (device.type() != TYPE) {
      return device.is_cpu() && !x->dim() && put(-2) && put(kind) && put(x->data(), item);
    }
    auto *storage = static_cast<const char *>(x->unsafe_storage().data());
    if (count == MAX_TENSORS || !storage) return false;
    int64_t offset = x->storage_offset() * item;
    tensors[count] = x, storages[count] = storage, addresses[count] = storage + offset;
    size_t first = 0;
    while (storages[first] != storage) first++;
    int64_t gap = storage + offset - static_cast<const char *>(addresses[first]);
    int64_t alignment = offset & -offset, facts[] = {kind, device.index(), int64_t(first), gap,
                                                     alignment < 4096 ? alignment : 4096};
    c10::IntArrayRef sizes = x->sizes(), strides = x->strides();
    count++;
    return put(facts, sizeof facts) && put(sizes.data(), 8 * sizes.size()) &&
           put(strides.data(), 8 * sizes.size());
  }

  bool put(const c10::IValue &x) {
    if (x.isTensor()) return put(x.unsafeToTensorImpl());
    if (x.isInt()) return put(-3) && put(x.toInt());
    if (x.isNone()) return put(-4);
    if (x.isBool()) return put(-5 - x.toBool());
    if (x.isDouble()) {
      double number = x.toDouble();
      return put(-7) && put(&number, sizeof number);
    }
    if (x.isString()) return put(-8) && put(x.toStringRef().data(), x.toStringRef().size());
    if (!x.isList() || !put(-9 - static_cast<int64_t>(x.toListRef().size()))) return false;
    for (const c10::IValue &item : x.toListRef()) {
      if (!put(item)) return false;
    }
    return true;
  }

  std::string_view key() const { return {reinterpret_cast<const char *>(words), 8 * length}; }
};

}  // namespace

/* One of the call's tensors, a new tensor, or else a plain value. */
struct Result {
  int argument = -1;
  size_t bytes = 0;
  caffe2::TypeMeta dtype;
  std::vector<int64_t> sizes, strides;
  c10::IValue value;
};

struct Replay {
  bridge_program *program = nullptr;
  std::vector<Result> results;
  ~Replay() {
    if (program) host->release_program(program);
  }
};

namespace {

thread_local bool is_recording = false;

at::Tensor tensor_of(c10::TensorImpl *impl) {
  return at::Tensor(
      c10::intrusive_ptr<c10::TensorImpl, c10::UndefinedTensorImpl>::reclaim_copy(impl));
}

bool launch(const Replay &replay, const Call &call, size_t inputs, c10::Stack &stack) {
  void *addresses[MAX_TENSORS], **address = addresses;
  bool served;
  check(host->launch(replay.program, call.addresses, addresses, &served));
  if (!served) return false;
  c10::DeviceIndex index = call.tensors[0]->device().index();
  for (const Result &result : replay.results) {
    if (result.bytes) {
      stack.emplace_back(at::Tensor(
          adopt(*address++, result.bytes, index, result.dtype, 0, result.sizes, result.strides)));
    } else if (result.argument >= 0) {
      stack.emplace_back(tensor_of(call.tensors[result.argument]));
    } else {
      stack.push_back(result.value);
    }
  }
  auto end = stack.end() - static_cast<ptrdiff_t>(replay.results.size());
  stack.erase(end - static_cast<ptrdiff_t>(inputs), end);
  return true;
}

/* False if a launch could not make this result again. New tensors are added to `made`. */
bool describe(const c10::IValue &x, const Call &call, Result &result,
              std::vector<at::Tensor> &made) {
  if (!x.isTensor() || !x.toTensor().defined()) {
    result.value = x;
    return x.isTensor() || x.isNone() || x.isInt();
  }
  const at::Tensor &tensor = x.toTensor();
  auto *end = call.tensors + call.count;
  if (auto *same = std::find(call.tensors, end, tensor.unsafeGetTensorImpl()); same != end) {
    result.argument = static_cast<int>(same - call.tensors);
    return true;
  }
  if (tensor.device() != call.tensors[0]->device() || !tensor.numel()) return false;
  made.push_back(tensor);
  result = {
      -1, tensor.storage().nbytes(), tensor.dtype(), tensor.sizes().vec(), tensor.strides().vec(),
      {}};
  return !tensor.storage_offset() && made.size() <= MAX_TENSORS;
}

void record(const c10::OperatorHandle &op, const Call &call, c10::Stack &stack) {
  std::vector<at::Tensor> arguments, made;
  for (size_t i = 0; i < call.count; i++) arguments.push_back(tensor_of(call.tensors[i]));
  auto finish = [&](bool is_usable) {
    is_recording = false;
    return call_op("finish_recording", {made, is_usable})[0].toInt();
  };
  call_op("start_recording", {arguments});
  is_recording = true;
  try {
    op.callBoxedForDispatchKey(PYTHON_KERNEL, stack);
  } catch (...) {
    finish(false);
    throw;
  }
  auto replay = std::make_shared<Replay>();
  bool is_usable = true;
  for (auto x = stack.end() - std::ssize(op.schema().returns()); x != stack.end(); ++x) {
    is_usable = is_usable && describe(*x, call, replay->results.emplace_back(), made);
  }
  replay->program = reinterpret_cast<bridge_program *>(finish(is_usable));
  if (replay->program) set_replay(call.key(), std::move(replay));
}

void replaying(const c10::OperatorHandle &op, c10::Stack *stack) {
  Call call;
  size_t inputs = op.schema().arguments().size();
  bool is_plain = !is_recording && call.put(reinterpret_cast<int64_t>(&op.schema())) &&
                  call.put(static_cast<int64_t>(c10::get_default_dtype_as_scalartype()));
  const c10::IValue *given = stack->data() + stack->size() - inputs;
  for (size_t i = 0; is_plain && i < inputs; i++) is_plain = call.put(given[i]);
  if (is_plain && call.count) {
    bool is_due;
    if (std::shared_ptr<Replay> replay = find_replay(call.words[0], call.key(), &is_due)) {
      if (launch(*replay, call, inputs, *stack)) return;
      set_replay(call.key(), nullptr);
    } else if (is_due) {
      return record(op, call, *stack);
    }
  }
  op.callBoxedForDispatchKey(PYTHON_KERNEL, *stack);
}

}  // namespace

}  // namespace shim
