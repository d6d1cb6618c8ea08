import jax, jax.numpy as jnp, flax.linen as nn
from jax.lax import optimization_barrier as bar
OPT=dict(prim='T',xt=1,rule=1)
def T(x): return bar(x.T.ravel()).reshape(x.shape[::-1])
def matmul(w,h):
    O=dict(OPT)
    i,o=w.shape
    if i>256 or not O['rule']: return w.T@h
    @jax.custom_jvp
    def d(w,h):
        if O['prim']=='T' or (O['prim']=='mix' and h.shape[1]>64): return T(w)@h
        return (h.T@w).T
    @d.defjvp
    def _(p,t):
        (w,h),(dw,dh)=p,t
        a=jnp.stack([(w[:,j][:,None]*dh).sum(0) for j in range(o)]) if o<=8 else (dh.T@w).T
        return T(w)@h, a+(h.T@dw).T
    return d(w,h)
class Dense(nn.Module):
    size: int
    @nn.compact
    def __call__(self,h):
        w=self.param('kernel',nn.initializers.zeros,(len(h),self.size),jnp.float32)
        b=self.param('bias',nn.initializers.zeros,(self.size,),jnp.float32)
        return matmul(w,h)+b[:,None]
