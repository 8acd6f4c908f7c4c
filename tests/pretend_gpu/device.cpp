// What a CPU build of torch lacks to let a tensor in host memory say that it is on cuda:0.
#include <ATen/detail/CUDAHooksInterface.h>
#include <c10/core/CPUAllocator.h>
#include <c10/core/TensorImpl.h>
#include <c10/core/impl/DeviceGuardImplInterface.h>

using namespace c10;
const Device card(kCUDA, 0);

// Autograd and every factory function switch devices and streams through this.
struct Guard : impl::NoOpDeviceGuardImpl<kCUDA> {
  Device exchangeDevice(Device) const override { return card; }
  Device getDevice() const override { return card; }
  Stream getStream(Device) const noexcept override { return Stream(Stream::DEFAULT, card); }
  Stream getDefaultStream(Device device) const override { return getStream(device); }
  Stream exchangeStream(Stream) const noexcept override { return getStream(card); }
};
C10_REGISTER_GUARD_IMPL(CUDA, Guard);

namespace at {
struct CUDAHooks : CUDAHooksInterface {
  CUDAHooks(CUDAHooksArgs) {}
  void init() const override {}
  bool isBuilt() const override { return true; }
  bool hasPrimaryContext(DeviceIndex) const override { return true; }
  Allocator* getPinnedMemoryAllocator() const override { return GetCPUAllocator(); }
};
REGISTER_CUDA_HOOKS(CUDAHooks);
}

struct Opened : TensorImpl {
  static constexpr auto device_member = &Opened::device_opt_;
};

extern "C" void relabel(TensorImpl* tensor, bool is_cuda) {
  Device device = is_cuda ? card : Device(kCPU);
  tensor->_change_backend_component_keys(device);
  tensor->*Opened::device_member = device;
  if (tensor->has_storage()) tensor->unsafe_storage().mutable_data_ptr().unsafe_set_device(device);
}
