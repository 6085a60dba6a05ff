#include "checkpoint/write/integer_rows.hpp"

#include <cstring>

#include "weight/public_rows.hpp"

namespace turnout::checkpoint {

IntegerRow::IntegerRow(const quant::RowSource& source, const PackedMatrix& matrix, i64 row,
                       quant::ScaleType type)
    : codes(matrix.layout.columns),
      zero_points(matrix.layout.row_groups()),
      scales(zero_points.size() * bytes_of(type)),
      biases(scales.size()) {
  std::vector<float> wide(zero_points.size());
  detail::read_row(source, matrix.layout, matrix.rows.first + row,
                   {codes.data(), true, scales.data(), type,
                    reinterpret_cast<signed char*>(zero_points.data()), nullptr, wide.data()});
  const auto middle = static_cast<u8>(traits_of(matrix.layout.encoding.element).zero());
  for (u8& code : codes) code += middle;
  for (u8& zero : zero_points) zero += middle;
  for (std::size_t group = 0; group < wide.size(); ++group) {
    const u32 bits = quant::scale_bits(type, wide[group]);
    std::memcpy(&biases[group * bytes_of(type)], &bits, bytes_of(type));
  }
}

}  // namespace turnout::checkpoint
