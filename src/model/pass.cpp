#include "model/pass.h"

#include <algorithm>

namespace hysparse {
namespace {

void run_sublayer(Pass& pass, const Sublayer& sublayer) {
  pass.scratch = pass.work.scratch;
  sublayer.run(pass);
}

void multiply_with_extras(Backend& backend, Scratch spare, const Rows& all, const Product& product,
                          const Extras& extras) {
  const Rows input = all.slice(0, product.output.rows);
  const Rows ordered = extras.order != nullptr ? spare.take(input.rows, input.cols) : input;
  if (extras.order != nullptr) backend.move_columns({input, extras.order, ordered});
  backend.linear({ordered, {&product, 1}});
  if (extras.down == nullptr) return;
  const Product down{extras.down, nullptr, spare.take(input.rows, extras.down->shape().rows)};
  const Product up{extras.up, nullptr, spare.take(input.rows, product.output.cols, product.output.type)};
  backend.linear({input, {&down, 1}});
  backend.linear({down.output, {&up, 1}});
  backend.move_columns({.input = up.output, .output = product.output, .accumulate = true});
}

void draw_tokens(Pass& pass, int token_count) {
  const Step& step = pass.step;
  const Workspace& work = pass.work;
  Rows unit;
  const Rows input = pass.read_input(pass.weights.head_input, step.output_rows, false, unit);
  for (int first = 0; first < step.output_rows; first += work.logit_rows) {
    const Rows logits =
        work.logits(std::min(work.logit_rows, step.output_rows - first), pass.plan.vocab_size);
    pass.linear(input.slice(first, logits.rows), {pass.weights.head, nullptr, logits});
    pass.backend.sample({logits, pass.plan.logit_cap, token_count, step.draws + first,
                         work.results + int64_t{first} * step.result_stride, step.result_stride});
  }
}

}  // namespace

Rows Pass::angles(int rotation, int rows) const {
  if (rotation == kNoRotation) return {};
  return work.angles[rotation](rows, 2 * static_cast<int>(plan.rotations[rotation].frequencies.size()));
}

void Pass::find_angles() {
  for (int index = 0; index < std::ssize(plan.rotations); ++index) {
    const Rotation& rotation = plan.rotations[index];
    backend.angles({step.positions, weights.frequencies[index], rotation.amplitude,
                    angles(index, step.total_rows()), rotation.growth});
  }
}

Rows Pass::read_input(const Junction& junction, int rows, bool wanted, Rows& unit) {
  for (Hooks* each : hooks) {
    if (const Rows kept = each->keep_input(*this, rows)) unit = kept;
  }
  if (wanted && !unit) unit = scratch.take(rows, plan.hidden);
  return residual.read(junction, rows, unit);
}

void Pass::linear(const Rows& input, std::span<const Product> products) {
  if (weights.extras.empty()) {
    backend.linear({input, products});
    return after(Linear{input, products});
  }
  std::vector<Product> plain;
  for (const Product& product : products) {
    const auto found = weights.extras.find(product.weight);
    if (found == weights.extras.end()) {
      plain.push_back(product);
    } else if (product.output.rows > 0) {
      multiply_with_extras(backend, scratch, input, product, found->second);
    }
  }
  if (!plain.empty()) backend.linear({input, plain});
  after(Linear{input, products});
}

void run_forward(Pass& pass, int token_count) {
  run_sublayer(pass, *pass.weights.input);
  pass.find_angles();
  for (; pass.layer < pass.plan.layer_count() && pass.rows().input > 0; ++pass.layer) {
    const auto& sublayers = pass.weights.layers[pass.layer];
    run_sublayer(pass, *sublayers.front());
    if (pass.rows().query == 0) continue;
    for (const auto& sublayer : std::span(sublayers).subspan(1)) run_sublayer(pass, *sublayer);
    for (Hooks* hooks : pass.hooks) hooks->after_layer(pass);
  }
  pass.layer = pass.plan.layer_count();
  for (Hooks* hooks : pass.hooks) hooks->after_layers(pass);
  if (pass.step.output_rows > 0) draw_tokens(pass, token_count);
}

}  // namespace hysparse
