#include "cases.hpp"

#include <sstream>

#include "base/fail.hpp"
#include "weight/weight_data.hpp"

namespace turnout::sweep {
namespace {

std::vector<i64> numbers(const std::string& text, char separator) {
  std::vector<i64> values;
  for (const std::string& part : split(text, separator)) values.push_back(std::stol(part));
  return values;
}

Shape parse_shape(const std::string& kind, Format format, const std::vector<i64>& sizes) {
  using gpu::Epilogue, gpu::RowMap;
  constexpr DType kType = DType::BFloat16;
  if (kind.ends_with('8')) {
    Shape shape = parse_shape(kind.substr(0, kind.size() - 1), format, sizes);
    if (shape.kind.row_map == RowMap::Gathered) shape.kind.row_map = RowMap::Grouped;
    shape.operand = kernels::Operand::Fp8;
    return shape;
  }
  if (kind == "linear" && sizes.size() == 2) {
    return {{kType, RowMap::Dense, Epilogue::Store}, format, sizes[0], sizes[1]};
  }
  if (kind == "swiglu" && sizes.size() == 2) {
    const i64 rows = round_up(sizes[0], 2 * quant::kPanelRows);
    return {{kType, RowMap::Dense, Epilogue::SwiGlu}, format, rows, sizes[1]};
  }
  if (kind == "gate_up" && sizes.size() == 4) {
    return {{kType, RowMap::Gathered, Epilogue::SwiGlu},
            format,
            2 * round_up(sizes[1], quant::kPanelRows),
            sizes[0],
            sizes[2],
            sizes[3]};
  }
  if (kind == "down" && sizes.size() == 4) {
    return {
        {kType, RowMap::Grouped, Epilogue::Store}, format, sizes[0], sizes[1], sizes[2], sizes[3]};
  }
  fail(ErrorCode::InvalidArgument, "no kind ", kind, " has ", sizes.size(), " sizes");
}

}  // namespace

std::vector<std::string> split(const std::string& text, char separator) {
  std::vector<std::string> parts;
  std::istringstream stream(text);
  for (std::string part; std::getline(stream, part, separator);) parts.push_back(part);
  return parts;
}

Case parse_case(const std::string& text) {
  const std::vector<std::string> fields = split(text, ':');
  if (fields.size() != 4) fail(ErrorCode::InvalidArgument, text, " is not a case");
  return {text.substr(0, text.rfind(':')),
          parse_shape(fields[0], parse_format(fields[1]), numbers(fields[2], 'x')),
          numbers(fields[3], ',')};
}

plan::GemmProblem problem_of(const Shape& shape, i64 tokens) {
  const u16 zero = 0;  // The type of the values decides that of the scales.
  const Weight sample = quantize(Tensor(&zero, DType::BFloat16, {1, 128}, {0, 0}), shape.format);
  quant::Layout layout = detail::WeightData::of(sample).layout;
  layout.experts = shape.experts;
  layout.rows = shape.rows;
  layout.columns = shape.columns;
  plan::GemmProblem problem = gpu::problem_of(shape.kind, layout, tokens * shape.top_k);
  problem.top_k = static_cast<int>(shape.top_k);
  problem.operand = shape.operand;
  return problem;
}

std::string card_text(const plan::Hardware& hardware) {
  std::ostringstream text;
  text << hardware.sms << '/' << hardware.shared_bytes_per_sm / 1024 << '/'
       << static_cast<int>(hardware.memory_bytes_per_second / 1e9) << '/'
       << static_cast<int>(hardware.clock_hertz / 1e6) << '/' << hardware.wgmma;
  return text.str();
}

plan::Hardware parse_card(const std::string& text) {
  const std::vector<i64> fields = numbers(text, '/');
  const bool hopper = fields.at(4) != 0;
  return {static_cast<int>(fields[0]),
          static_cast<int>(fields[1] * 1024),
          fields[2] * 1e9,
          fields[3] * 1e6,
          hopper,
          hopper,
          hopper};
}

}  // namespace turnout::sweep
