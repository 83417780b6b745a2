from tvm.script import tirx as T


@T.prim_func(s_tir=True)
def gram(x: T.Buffer((16, 16), "float32"), y: T.Buffer((16, 16), "float32")):
    for i, j, k in T.grid(16, 16, 16):
        with T.sblock("product"):
            vi, vj, vk = T.axis.remap("SSR", [i, j, k])
            with T.init():
                y[vi, vj] = T.float32(0)
            y[vi, vj] = y[vi, vj] + x[vi, vk] * x[vk, vj]
