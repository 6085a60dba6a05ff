#include "moe/buffers.hpp"

#include <bit>
#include <charconv>
#include <functional>
#include <type_traits>

#include "backend/cuda/kernels/sources.hpp"
#include "base/fail.hpp"
#include "moe/moe_data.hpp"
#include "moe/parameters.hpp"
#include "runtime/tracked_memory.hpp"
#include "weight/parts.hpp"
#include "weight/weight_data.hpp"

namespace turnout::detail {
namespace {

/// The last word of a descriptor. It changes with the kernels, since the packed layout may.
std::string seal_of(std::string_view numbers, std::string_view kind) {
  static constexpr std::hash<std::string_view> kHash;
  static const std::size_t kernels = [] {
    std::size_t all = 0;
    for (const SourceFile& file : kernels::sources()) all = all * 31 + kHash(file.text);
    return all;
  }();
  return std::to_string(kernels ^ kHash(numbers) ^ kHash(kind));
}

template <class Layout, class Visitor>
void visit_layout(Layout& layout, Visitor& visitor) {
  auto& encoding = layout.encoding;
  visitor.fields(layout.rows, layout.columns, layout.experts, layout.group_size, encoding.element,
                 encoding.scale, encoding.chunk_scales, encoding.offset, encoding.reordered);
}

template <class Constants, class Visitor>
void visit_constants(Constants& activation, Visitor& visitor) {
  visitor.fields(activation.limit, activation.alpha, activation.beta, activation.gate_cap,
                 activation.up_cap);
}

template <class Options, class Visitor>
void visit_options(Options& options, Visitor& visitor) {
  auto& [top_k, routing, activation] = options;
  visitor.fields(top_k, routing.kind, routing.renormalize, routing.groups, routing.top_groups,
                 routing.scale, activation.kind);
  visit_constants(activation, visitor);
}

class DescriptorWriter {
 public:
  template <class... Values>
  void fields(Values... values) {
    (field(values), ...);
  }

  void weight(const Weight& weight) {
    const WeightData& data = WeightData::of(weight);
    visit_layout(data.layout, *this);
    field(data.stacked);
    result_.memory.push_back(data.bytes);
  }

  void floats(const std::optional<Array>& array) {
    field(array ? array->element_count() : 0);
    if (!array) return;
    result_.memory.emplace_back(
        Tensor(array->data(), DType::UInt8, {4 * array->element_count()}, array->device()),
        std::make_shared<const Array>(*array));
  }

  Buffers finish(std::string_view kind) && {
    // A framework may copy the bytes on any of its streams.
    if (const Device device = result_.memory[0].device(); device.is_cuda()) {
      cuda::lose_track(device.index);
    }
    result_.descriptor += seal_of(result_.descriptor, kind);
    return std::move(result_);
  }

 private:
  template <class Value>
  void field(Value value) {
    if constexpr (std::is_same_v<Value, float>) {
      field(std::bit_cast<u32>(value));
    } else {
      result_.descriptor.append(std::to_string(static_cast<i64>(value))).push_back(' ');
    }
  }

  Buffers result_;
};

class DescriptorReader {
 public:
  DescriptorReader(std::span<const Array> memory, std::string_view descriptor,
                   std::string_view kind)
      : memory_(memory), numbers_(descriptor.substr(0, descriptor.rfind(' ') + 1)), kind_(kind) {
    if (descriptor.substr(numbers_.size()) != seal_of(numbers_, kind)) {
      fail(ErrorCode::InvalidArgument, "the descriptor \"", descriptor, "\" is not that of a ",
           kind,
           " packed by this build of Turnout; load the model from its checkpoint or state_dict");
    }
  }

  template <class... Values>
  void fields(Values&... values) {
    ((values = field<Values>()), ...);
  }

  template <class Value>
  Value field() {
    if constexpr (std::is_same_v<Value, float>) {
      return std::bit_cast<float>(field<u32>());
    } else {
      i64 number = 0;
      std::from_chars(numbers_.data(), numbers_.data() + numbers_.size(), number);
      numbers_.remove_prefix(numbers_.find(' ') + 1);
      return static_cast<Value>(number);
    }
  }

  Weight weight() {
    quant::Layout layout;
    visit_layout(layout, *this);
    const bool stacked = field<bool>();
    return WeightData::wrap({buffer(layout.bytes()), layout, stacked, true});
  }

  std::optional<Array> floats() {
    const i64 count = field<i64>();
    if (count == 0) return std::nullopt;
    const Array& bytes = buffer(4 * count);
    return Array(Tensor(bytes.data(), DType::Float32, {count}, bytes.device()),
                 std::make_shared<const Array>(bytes));
  }

  void finish() const {
    if (taken_ != memory_.size()) refuse_count();
  }

 private:
  [[noreturn]] void refuse_count() const {
    fail(ErrorCode::InvalidArgument, "the ", memory_.size(),
         " packed buffers are not as many as this ", kind_, " has");
  }

  const Array& buffer(i64 bytes) {
    if (taken_ == memory_.size()) refuse_count();
    const Array& array = memory_[taken_++];
    const std::string_view name = "a packed buffer";
    check_packed_bytes(name, array, bytes);
    if (array.device() != memory_[0].device()) {
      fail(ErrorCode::InvalidArgument, name, " is on ", array.device(), ", but must be on ",
           memory_[0].device());
    }
    return array;
  }

  std::span<const Array> memory_;
  std::string_view numbers_;
  std::string_view kind_;
  std::size_t taken_ = 0;
};

}  // namespace

Buffers buffers_of(const Weight& weight) {
  DescriptorWriter writer;
  writer.weight(weight);
  return std::move(writer).finish("weight");
}

Weight weight_over(std::span<const Array> memory, std::string_view descriptor) {
  DescriptorReader reader(memory, descriptor, "weight");
  Weight weight = reader.weight();
  reader.finish();
  return weight;
}

Buffers buffers_of(const MoE& layer) {
  const RouterData::Contents& router = RouterData::of(layer.parts().first).contents;
  const ExpertsData& data = ExpertsData::of(layer.parts().second);
  const ExpertsData::Contents& experts = data.contents;
  DescriptorWriter writer;
  visit_options(layer.options(), writer);
  writer.fields(router.experts, router.logits.count, experts.shared.has_value());
  for (const Weight& weight : {router.logits.weight, experts.first, experts.down})
    writer.weight(weight);
  if (experts.shared) {
    writer.weight(experts.shared->first);
    writer.weight(experts.shared->down);
  }
  for (const auto& bias : {router.bias, router.selection_bias, router.expert_scales,
                           experts.first_bias, experts.down_bias})
    writer.floats(bias);
  return std::move(writer).finish("layer");
}

MoE layer_over(std::span<const Array> memory, std::string_view descriptor) {
  DescriptorReader reader(memory, descriptor, "layer");
  MoEOptions options;
  visit_options(options, reader);
  i64 count = 0;
  i64 logits = 0;
  bool has_shared = false;
  reader.fields(count, logits, has_shared);
  RouterData::Contents router = {options.top_k, options.routing, count, {reader.weight(), logits}};
  ExpertsData::Contents experts = {options.activation,
                                   options.routing.kind == Routing::Kind::SigmoidInput,
                                   reader.weight(), reader.weight()};
  if (has_shared) {
    experts.shared = {reader.weight(), reader.weight()};
    if (logits > count) experts.shared->gate = router.logits;
  }
  for (auto* bias : {&router.bias, &router.selection_bias, &router.expert_scales,
                     &experts.first_bias, &experts.down_bias})
    *bias = reader.floats();
  reader.finish();
  const Device device = memory[0].device();
  return {RouterData::make(std::move(router), device),
          ExpertsData::make(std::move(experts), device)};
}

Buffers copies_in(const Router& router) {
  const RouterData::Contents& contents = RouterData::of(router).contents;
  DescriptorWriter writer;
  writer.weight(contents.logits.weight);
  writer.floats(contents.bias);
  writer.floats(contents.selection_bias);
  return std::move(writer).finish("router");
}

Buffers copies_in(const Experts& experts) {
  const ExpertsData& data = ExpertsData::of(experts);
  if (data.gate() == nullptr && !data.contents.first_bias && !data.contents.down_bias) return {};
  DescriptorWriter writer;
  if (data.gate() != nullptr) writer.weight(data.gate()->weight);
  writer.floats(data.contents.first_bias);
  writer.floats(data.contents.down_bias);
  return std::move(writer).finish("set of experts");
}

Buffers buffers_of(const Experts& experts) {
  const ExpertsData::Contents& contents = ExpertsData::of(experts).contents;
  if (contents.shared || contents.weights_on_input) {
    fail(ErrorCode::InvalidArgument,
         "experts with a shared expert or with weights_on_input become buffers only in a layer");
  }
  DescriptorWriter writer;
  writer.fields(contents.activation.kind);
  visit_constants(contents.activation, writer);
  writer.weight(contents.first);
  writer.weight(contents.down);
  writer.floats(contents.first_bias);
  writer.floats(contents.down_bias);
  return std::move(writer).finish("set of experts");
}

Experts experts_over(std::span<const Array> memory, std::string_view descriptor) {
  DescriptorReader reader(memory, descriptor, "set of experts");
  Activation activation;
  reader.fields(activation.kind);
  visit_constants(activation, reader);
  ExpertsData::Contents contents = {activation,      false,           reader.weight(),
                                    reader.weight(), reader.floats(), reader.floats()};
  reader.finish();
  return ExpertsData::make(std::move(contents), memory[0].device());
}

ExpertsArguments arguments_of(const Experts& experts) {
  const ExpertsData& data = ExpertsData::of(experts);
  const i64 count = experts.num_experts();
  const i64 hidden = experts.hidden_size();
  const i64 width = experts.intermediate_size();
  const int inputs = traits_of(data.packed.activation).inputs;
  const Weight first = data.contents.first.to(Device::cpu());
  LayerExtras biases;
  biases.gate_up_bias = unpadded(data.contents.first_bias, width, {count, inputs * width});
  biases.down_bias = unpadded(data.contents.down_bias, hidden, {count, hidden});
  return {inputs == 1 ? first : unpad_halves(first, width), data.contents.down.to(Device::cpu()),
          biases};
}

}  // namespace turnout::detail
