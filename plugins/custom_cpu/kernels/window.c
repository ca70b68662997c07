#include "kernels/window.h"

window window_of(const dsdk_call *call, const dsdk_tensor *x, const dsdk_tensor *y,
                 const int64_t kernel_size[2]) {
  const dsdk_attribute *dilation = find_attribute(call, "dilation");
  window_axis axes[2];
  for (int i = 0; i < 2; i++) {
    axes[i] = (window_axis){.pixels = x->shape[2 + i],
                            .windows = y->shape[2 + i],
                            .taps = kernel_size[i],
                            .stride = find_attribute(call, "stride")->ints[i],
                            .dilation = dilation ? dilation->ints[i] : 1,
                            .before = find_attribute(call, "padding")->ints[i]};
  }
  return (window){.down = axes[0], .across = axes[1]};
}

bool has_channels_last(const dsdk_tensor *images) {
  int64_t channel = llabs(byte_stride(images, 1));
  int64_t pixel = llabs(byte_stride(images, images->shape[3] > 1 ? 3 : 2));
  return channel != 0 && (channel < pixel || images->shape[2] * images->shape[3] == 1);
}
