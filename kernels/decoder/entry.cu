// The entry point of the mixers, the sampler and other small kernels. Python names the Body.
//
// A body's constructor runs while earlier kernels of the step still do, so it may touch only
// weights and what the last step left. That is complete, since the kernel that ends a step never
// triggers.
static_assert(sizeof(Body::Shared) <= Config::kSharedBytes);

extern "C" __global__ void CLUSTER __launch_bounds__(Config::kThreads, Config::kResidentBlocks)
    ENTRY(const __grid_constant__ Body::Operands operands) {
  if constexpr (Config::kTriggersFirst) pdl_trigger();
  Body body(operands, at<Body::Shared>(shared_memory()), blockIdx.x);
  if (body.idle()) return;
  pdl_wait();
  if constexpr (Config::kTriggers) pdl_trigger();
  body.run();
}
