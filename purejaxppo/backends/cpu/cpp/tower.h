// A stack of layers from some of the inputs to one head or two, built from its description.
#pragma once

#include "activation.h"
#include "convolution.h"
#include "gru.h"
#include "input.h"
#include "lstm.h"
#include "norm.h"

namespace purejaxppo {
namespace {

class Tower {
 public:
  Matrix outputs{}, by_outputs{};  // [all heads' outputs, the tile's rows]

  explicit Tower(const TowerSpec& spec)
      : spec_(spec), layers_(allocate<Layer*>(spec.depth)), ends_(allocate<Values*>(spec.depth)) {
    while (depth_ < spec.depth) add(spec.layers[depth_]);
    require(num_heads_, "a tower needs a head");
  }

  TowerSizes sizes() const { return {num_outputs_, memory_, kept_.floats_for_a_row(), start_}; }

  void prepare(const Setup& setup) {
    // The loss reads whole vectors, which must hold numbers even past the last row.
    outputs = zeros(num_outputs_, setup.rows);
    if (setup.training) by_outputs = blank(num_outputs_, setup.rows);
    for (int64_t h = 0, first = 0; h < num_heads_; first += heads_[h++]->size()) {
      heads_[h]->outputs = outputs.slice(first, heads_[h]->size());
      if (setup.training) heads_[h]->by_outputs = by_outputs.slice(first, heads_[h]->size());
    }
    for (int64_t l = depth_; l-- > 0;) layers_[l]->prepare(setup);
  }

  // Gathers the tile's inputs. `kept` is where the forward pass leaves its activations.
  void read(const Tile& tile, float* kept) {
    kept_.place(kept, tile.size);
    for (int64_t l = 0; l < depth_; ++l) layers_[l]->read(tile);
  }

  void forward(const Tile& tile) {
    for (int64_t l = 0; l < depth_; ++l) layers_[l]->forward(tile);
  }

  // A clipped sample often has a gradient of exactly 0, and then skips the backward pass.
  void drop_rows_without_gradient(Tile& tile) {
    if (memory_)
      return;  // in a recurrent layer, the gradients of later steps flow through every row
    const int64_t before = tile.size;
    for (int64_t r = before; r-- > 0;) {
      int64_t zeros = 0;
      while (zeros < num_outputs_ && by_outputs[zeros][r] == 0) ++zeros;
      if (zeros < num_outputs_) continue;
      const int64_t last = tile.samples = --tile.size;
      kept_.drop(r), tile.rows[r] = tile.rows[last];
      for (int64_t o = 0; o < num_outputs_; ++o) by_outputs[o][r] = by_outputs[o][last];
    }
    for (int64_t l = 0; tile.size < before && l < depth_; ++l) layers_[l]->read(tile);
  }

  void backward(const Tile& tile) {
    for (int64_t l = depth_; l-- > 0;) layers_[l]->backward(tile);
  }

  void write(float* gradient) const {
    for (int64_t l = 0; l < depth_; ++l) layers_[l]->write(gradient);
  }

 private:
  // An input opens a branch, the next layers extend it, and a join concatenates all branches.
  void add(const LayerSpec& spec) {
    const uint64_t all_bits = spec.size | spec.start | spec.height | spec.width | spec.stride;
    require(all_bits < kMaxSize, "a size is out of range");
    if (spec.kind == Kind::kInput) {
      require(spec.height * spec.width < kMaxSize, "a size is out of range");
      ends_[branches_++] = &make<Input>(spec, spec_.inputs).out;
      return;
    }
    require(branches_, "a tower must start with an input");
    Values*& end = ends_[branches_ - 1];
    const bool is_flat = branches_ == 1 && end->positions() == 1;
    const auto claim = [&](int64_t count) {
      require(spec.height == end->columns, "a layer's parameters don't fit its input");
      require(0 < count && spec.start + count <= spec_.parameters, "a layer lies outside params");
      start_ = least(start_, spec.start);
    };
    switch (spec.kind) {
      case Kind::kPatches: end = &make<Patches>(spec, *end, kept_).out; return;
      case Kind::kJoin: {
        Values* const joined = &make<Join>(ends_, branches_, kept_).out;
        ends_ = allocate<Values*>(spec_.depth), branches_ = 1, ends_[0] = joined;
        return;
      }
      case Kind::kDense:
        claim(Dense::parameters(end->columns, spec.size));
        end = &make<Dense>(spec, *end, kept_).out;
        return;
      case Kind::kGru:
        require(is_flat && !memory_, "a memory is out of place");
        claim(Gru::parameters(end->columns, spec.size));
        end = &make<Gru>(spec, *end, kept_).out, memory_ = Gru::kCarried * spec.size;
        return;
      case Kind::kLstm:
        require(is_flat && !memory_, "a memory is out of place");
        claim(Lstm::parameters(end->columns, spec.size));
        end = &make<Lstm>(spec, *end, kept_).out, memory_ = Lstm::kCarried * spec.size;
        return;
      case Kind::kHead:
        require(is_flat && num_heads_ < 2, "a head is out of place");
        claim(Dense::parameters(end->columns, spec.size));
        heads_[num_heads_++] = &make<Head>(spec, *end, depth_ + 1 < spec_.depth);
        num_outputs_ += spec.size;
        return;
      default:
        require(end->learned, "an activation or a norm is out of place");
        if (spec.kind != Kind::kNorm) return add_activation(spec.kind, *end);
        claim(Norm::parameters(end->columns));
        make<Norm>(spec, *end, kept_);
    }
  }

  void add_activation(Kind kind, Values& values) {
    switch (kind) {
      case Kind::kTanh: return void(make<Activation<Tanh>>(values, kept_));
      case Kind::kRelu: return void(make<Activation<Relu>>(values, kept_));
      case Kind::kLeakyRelu: return void(make<Activation<LeakyRelu>>(values, kept_));
      case Kind::kSwish: return void(make<Activation<Swish>>(values, kept_));
      case Kind::kGelu: return void(make<Activation<Gelu>>(values, kept_));
      case Kind::kElu: return void(make<Activation<Elu>>(values, kept_));
      default: require(false, "a layer is of an unknown kind");
    }
  }

  template <typename Type, typename... Arguments>
  Type& make(Arguments&&... arguments) {
    Type* const layer = new (allocate<Type>(1)) Type(arguments...);
    layers_[depth_++] = layer;
    return *layer;
  }

  const TowerSpec spec_;
  Layer** const layers_;
  Values** ends_;  // the outputs of the open branches
  Head* heads_[2]{};
  Kept kept_;
  int64_t depth_ = 0, branches_ = 0, num_heads_ = 0, num_outputs_ = 0, memory_ = 0,
          start_ = kMaxSize;
};

}  // namespace
}  // namespace purejaxppo
