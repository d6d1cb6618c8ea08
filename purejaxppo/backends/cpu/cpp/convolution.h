// A convolution is a dense layer on an image's patches. These layers cut and join the images.
#pragma once

#include "layer.h"

namespace purejaxppo {
namespace {

INLINE void add(const float* from, float* to, int64_t size) {
  int64_t i = 0;
  for (; i + kLanes <= size; i += kLanes) store(to + i, load(to + i) + load(from + i));
  for (; i < size; ++i) to[i] += from[i];
}

// im2col: one row for each position of the window, holding its [size, size, channels] values.
class Patches final : public Layer {
 public:
  Values out;

  Patches(const LayerSpec& spec, Values& in, Kept& kept)
      : out{0}, in_(in), size_(spec.size), stride_(spec.stride) {
    require(0 < size_ && size_ <= least(in.height, in.width) && stride_ > 0,
            "a window doesn't fit");
    out = {size_ * size_ * in.columns, (in.height - size_) / stride_ + 1,
           (in.width - size_) / stride_ + 1};
    out.learned = in.learned;
    kept.add(out);
  }

  void prepare(const Setup& setup) override {
    if (out.learned) make_room_for_delta(out, setup);
  }

  void forward(const Tile& tile) override {
    for_pieces(tile, in_.value, out.value,
               [](float* image, float* patch, int64_t size) { copy(image, patch, size); });
  }

  void backward(const Tile& tile) override {
    if (!in_.learned) return;
    std::memset(in_.delta.data, 0, in_.value.rows * in_.delta.stride * sizeof(float));
    for_pieces(tile, in_.delta, out.delta,
               [](float* image, float* patch, int64_t size) { add(patch, image, size); });
  }

 private:
  // A piece is a row of the window if the image has no padding, and otherwise one position.
  template <typename Move>
  INLINE void for_pieces(const Tile& tile, Matrix images, Matrix patches, Move move) const {
    const int64_t run = images.stride == images.columns ? size_ : 1, length = run * images.columns;
    const int64_t size = size_, width = in_.width;
    for (int64_t sample = 0, patch = 0; sample < tile.size; ++sample) {
      for (int64_t y = 0; y < out.height; ++y) {
        for (int64_t x = 0; x < out.width; ++x) {
          const int64_t corner = (sample * in_.height + y * stride_) * width + x * stride_;
          float* piece = patches[patch++];
          for (int64_t i = 0; i < size; ++i) {
            for (int64_t j = 0; j < size; j += run, piece += length) {
              move(images[corner + i * width + j], piece, length);
            }
          }
        }
      }
    }
  }

  Values& in_;
  const int64_t size_, stride_;
};

// Flattens images and vectors, and concatenates them.
class Join final : public Layer {
 public:
  Values out;

  Join(Values* const* parts, int64_t count, Kept& kept) : out{0}, parts_(parts), count_(count) {
    for (int64_t i = 0; i < count; ++i) {
      out.columns += parts[i]->positions() * parts[i]->columns;
      out.learned |= parts[i]->learned;
    }
    kept.add(out);
  }

  void prepare(const Setup& setup) override { make_room_for_delta(out, setup); }

  void forward(const Tile& tile) override {
    for_positions(tile, [&](const Values& part, int64_t row, int64_t sample, int64_t column) {
      copy(part.value[row], out.value[sample] + column, part.columns);
    });
    clear_padding(out.value);
  }

  void backward(const Tile& tile) override {
    for_positions(tile, [&](const Values& part, int64_t row, int64_t sample, int64_t column) {
      if (part.learned) copy(out.delta[sample] + column, part.delta[row], part.columns);
    });
  }

 private:
  template <typename Visit>
  INLINE void for_positions(const Tile& tile, Visit visit) const {
    for (int64_t sample = 0; sample < tile.size; ++sample) {
      for (int64_t i = 0, column = 0; i < count_; ++i) {
        const Values& part = *parts_[i];
        for (int64_t at = 0; at < part.positions(); ++at, column += part.columns) {
          visit(part, sample * part.positions() + at, sample, column);
        }
      }
    }
  }

  Values* const* parts_;
  const int64_t count_;
};

}  // namespace
}  // namespace purejaxppo
