from bitlinear.backends.cuda.variants import *
def plan(problem, rows, hardware, may_unpack):
    if rows <= 16 or problem.dtype == torch.float32:
        t = 1 if rows == 1 else 16
        return Decode(tokens=t,tiles=2,stages=3,ranks=1,prefetch_k=4096,resident_blocks=1,warps_n=1,warps_k=4,quantize_here=t==1 and problem.activations=="int8")
    return Prefill(tokens=128,tiles=1,stages=4,ranks=1,prefetch_k=1024,resident_blocks=1,warps=8,wgmma=hardware.is_hopper)
