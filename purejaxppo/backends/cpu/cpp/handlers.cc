// The library's entry points. Each names XLA's arguments in order, and passes them on.
#include "update.h"

namespace purejaxppo {
namespace {

using Any = ffi::AnyBuffer;
using Pool = ffi::ThreadPool;

ffi::Error on_forward(Pool pool, std::string_view set, Sizes first, Sizes second, Buffer params,
                      Any x, Any second_x, Buffer carry, Flags ended, Result outputs,
                      Result last_carry, Result kept) {
  const NetworkArguments network{set, {first, second}, params, {x, second_x}, carry, ended};
  return guarded([&] { forward(pool, network, *outputs, *last_carry, *kept); });
}

ffi::Error on_backward(Pool pool, std::string_view set, Sizes first, Sizes second, Buffer params,
                       Any x, Any second_x, Buffer carry, Flags ended, Buffer kept,
                       Buffer by_outputs, Buffer by_last_carry, Result gradient) {
  const NetworkArguments network{set, {first, second}, params, {x, second_x}, carry, ended};
  return guarded([&] { backward(pool, network, kept, by_outputs, by_last_carry, *gradient); });
}

ffi::Error on_update(Pool pool, std::string_view set, Sizes first, Sizes second, Buffer params,
                     Any x, Any second_x, Buffer carry, Flags ended, int64_t family, Sizes parts,
                     Sizes arrays, int64_t log_std, bool clip_value, float mean_weight,
                     float square_weight, Buffer mean, Buffer square, Any actions, Flags legal,
                     Flags squashed, Buffer log_probs, Buffer advantages, Buffer targets,
                     Buffer values, ffi::Buffer<ffi::S32> minibatches, Buffer hparams,
                     Buffer schedule, Result new_params, Result new_mean, Result new_square,
                     Result rows) {
  const NetworkArguments network{set, {first, second}, params, {x, second_x}, carry, ended};
  const AdamArguments state{{params, mean, square}, {*new_params, *new_mean, *new_square}};
  const UpdateArguments rest{Family(family), parts,         arrays,  log_std, clip_value,
                             mean_weight,    square_weight, actions, legal,   squashed,
                             log_probs,      advantages,    targets, values,  minibatches,
                             hparams,        schedule,      *rows};
  return guarded([&] { Update(network, state, rest).run(pool); });
}

ffi::Error on_adam(Pool pool, std::string_view set, Buffer params, Buffer mean, Buffer square,
                   Buffer grads, Buffer step, Result new_params, Result new_mean,
                   Result new_square) {
  const AdamArguments state{{params, mean, square}, {*new_params, *new_mean, *new_square}};
  return guarded([&] { adam(pool, set, state, grads, step); });
}

auto with_instruction_set() {
  return ffi::Ffi::Bind().Ctx<Pool>().Attr<std::string_view>("instruction_set");
}

auto with_network() {
  return with_instruction_set()
      .Attr<Sizes>("first")
      .Attr<Sizes>("second")
      .Arg<Buffer>()
      .Arg<Any>()
      .Arg<Any>()
      .Arg<Buffer>()
      .Arg<Flags>();
}

}  // namespace

#pragma GCC visibility push(default)

extern "C" bool purejaxppo_supports(const char* instruction_set) {
  return find_instruction_set(instruction_set);
}

// The number of floats per row that a tower's forward pass keeps, or 0 if the tower is invalid.
extern "C" int64_t purejaxppo_kept(const int64_t* layers, int64_t length) {
  int64_t kept = 0;
  reuse_scratch();
  guarded([&] {
    kept = baseline.measure(tower_spec(Sizes(layers, length), INT64_MAX, INT64_MAX)).kept;
  });
  return kept;
}

XLA_FFI_DEFINE_HANDLER_SYMBOL(purejaxppo_forward, on_forward,
                              with_network().Ret<Buffer>().Ret<Buffer>().Ret<Buffer>());

XLA_FFI_DEFINE_HANDLER_SYMBOL(
    purejaxppo_backward, on_backward,
    with_network().Arg<Buffer>().Arg<Buffer>().Arg<Buffer>().Ret<Buffer>());

XLA_FFI_DEFINE_HANDLER_SYMBOL(purejaxppo_update, on_update,
                              with_network()
                                  .Attr<int64_t>("family")
                                  .Attr<Sizes>("parts")
                                  .Attr<Sizes>("arrays")
                                  .Attr<int64_t>("log_std")
                                  .Attr<bool>("clip_value")
                                  .Attr<float>("mean_weight")
                                  .Attr<float>("square_weight")
                                  .Arg<Buffer>()
                                  .Arg<Buffer>()
                                  .Arg<Any>()
                                  .Arg<Flags>()
                                  .Arg<Flags>()
                                  .Arg<Buffer>()
                                  .Arg<Buffer>()
                                  .Arg<Buffer>()
                                  .Arg<Buffer>()
                                  .Arg<ffi::Buffer<ffi::S32>>()
                                  .Arg<Buffer>()
                                  .Arg<Buffer>()
                                  .Ret<Buffer>()
                                  .Ret<Buffer>()
                                  .Ret<Buffer>()
                                  .Ret<Buffer>());

XLA_FFI_DEFINE_HANDLER_SYMBOL(purejaxppo_adam, on_adam,
                              with_instruction_set()
                                  .Arg<Buffer>()
                                  .Arg<Buffer>()
                                  .Arg<Buffer>()
                                  .Arg<Buffer>()
                                  .Arg<Buffer>()
                                  .Ret<Buffer>()
                                  .Ret<Buffer>()
                                  .Ret<Buffer>());

#pragma GCC visibility pop

}  // namespace purejaxppo
