#include "checkpoint/load.hpp"

#include <string>
#include <vector>

#include "checkpoint/quantizing.hpp"
#include "quant/formats.hpp"
#include "weight/layout.hpp"
#include "weight/parts.hpp"

namespace turnout::checkpoint {
namespace {

std::string describe_storage(const StoredWeight& weight) {
  return weight.is_quantized() ? weight.describe() : "unquantized " + weight.codes->dtype_name;
}

/// 16-bit activations have no use for wider weights.
Format for_halves(Format stored) { return stored == Format::Float32 ? Format::BFloat16 : stored; }

Weight load_on_cpu(std::span<const StoredMatrix> matrices, const Dims& shape,
                   const LoadOptions& options) {
  const StoredWeight& first = *matrices[0].weight;
  std::vector<Codes> held;
  std::vector<detail::CodedPart> coded;
  std::vector<detail::DensePart> dense;
  const StoredMatrix* previous = nullptr;
  std::optional<Array> stored;
  for (const StoredMatrix& matrix : matrices) {
    // Gate and up may be rows of one matrix, which is then read once.
    if (!stored || previous->weight != matrix.weight || previous->index != matrix.index)
      stored = matrix.weight->codes->read(matrix.index);
    previous = &matrix;
    const auto& [codes, scales, global_scale, zero_points, biases, bits, order] =
        held.emplace_back(matrix.read(*stored));
    const std::string name = matrix.name_of(*matrix.weight->codes);
    if (first.is_quantized()) {
      coded.push_back({name,
                       matrix.name_of(*matrix.weight->scales),
                       {codes, scales, global_scale, zero_points, biases, bits, order}});
    } else {
      dense.push_back({name, codes});
    }
  }
  return blaming_the_file([&] {
    if (first.is_quantized()) return detail::pack_parts(first.format, shape, coded);
    const bool halves = options.half_activations || options.device.is_cuda();
    const Format format =
        options.quantize.value_or(halves ? for_halves(first.format) : first.format);
    const QuantizeOptions how = {options.group_size, false, options.bits, options.rounding};
    detail::Scaling scaling = scaling_of(matrices, format);
    scaling.input_sizes = input_sizes_of(first, format, how);
    return detail::quantize_parts(format, how, shape, dense, std::move(scaling));
  });
}

}  // namespace

void check_group_size_has_format(const LoadOptions& options) {
  if (!options.quantize && options.rounding == Rounding::Plain)
    fail(ErrorCode::InvalidArgument, "Checkpoint: plain rounding needs a format to quantize to");
  if (options.quantize || options.group_size == 0) return;
  fail(ErrorCode::InvalidArgument, "Checkpoint: group_size ", options.group_size,
       " needs a format to quantize to");
}

void check_options(const StoredWeight& weight, const LoadOptions& options) {
  check_group_size_has_format(options);
  if (!options.quantize) return;
  if (weight.is_quantized()) {
    const bool same_groups = options.group_size == 0 || options.group_size == weight.group_size;
    const bool same_bits = options.bits == 0 || options.bits == weight.bits;
    if (options.quantize == weight.format && same_groups && same_bits) return;
    fail(ErrorCode::InvalidArgument, "Checkpoint: '", without_controls(weight.module),
         "' is already ", weight.describe(), "; load it without quantizing it again to ",
         *options.quantize, options.bits == 0 ? "" : concat(options.bits));
  }
  (void)detail::quantized_layout("Checkpoint: '" + without_controls(weight.module) + "'",
                                 *options.quantize, {options.group_size, false, options.bits},
                                 weight.shape);
}

void check_same_storage(std::span<const StoredMatrix> matrices) {
  const StoredWeight& first = *matrices[0].weight;
  const std::string expected = describe_storage(first);
  for (const StoredMatrix& matrix : matrices) {
    const std::string storage = describe_storage(*matrix.weight);
    if (storage != expected) {
      matrix.weight->codes->reject("is ", storage, ", but '", first.codes->name,
                                   "', with which it is stacked, is ", expected);
    }
  }
}

Weight load_weight(std::span<const StoredMatrix> matrices, const Dims& shape,
                   const LoadOptions& options) {
  check_same_storage(matrices);
  check_options(*matrices[0].weight, options);
  if (shape.size() == 3) {
    const std::size_t parts = matrices.size() / static_cast<std::size_t>(shape[0]);
    const std::optional<Weight> stack =
        detail::stack_alike(shape[0], options.device, [&](i64 index) {
          return load_on_cpu(matrices.subspan(static_cast<std::size_t>(index) * parts, parts),
                             {shape[1], shape[2]}, options);
        });
    if (stack) return *stack;
  }
  return load_on_cpu(matrices, shape, options).to(options.device);
}

Weight load_weight(const StoredWeight& weight, const LoadOptions& options, bool interleaved) {
  const i64 runs = interleaved ? 2 : 1;
  std::vector<StoredMatrix> matrices;
  for (i64 index = 0; index < (weight.is_stack() ? weight.shape[0] : 1); ++index) {
    for (i64 run = 0; run < runs; ++run) {
      matrices.emplace_back(weight, weight.is_stack() ? std::optional(index) : std::nullopt)
          .rows = {run, runs, weight.shape[-2] / runs};
    }
  }
  return load_weight(matrices, weight.shape, options);
}

i64 loaded_bytes(const StoredWeight& weight) {
  quant::Layout layout =
      detail::layout_for(without_controls(weight.module), for_halves(weight.format),
                         {.group_size = weight.group_size,
                          .zero_points = weight.zero_points != nullptr,
                          .bits = weight.bits,
                          .reordered = weight.reordered},
                         weight.shape);
  const bool integers = quant::info_of(weight.format).has_free_groups();
  if (integers && layout.group_size > 0 && weight.scales->dtype == DType::Float32)
    layout.encoding.scale = quant::ScaleType::Float32;
  return layout.bytes();
}

}  // namespace turnout::checkpoint
