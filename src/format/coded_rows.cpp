#include "format/coded_rows.hpp"

#include <algorithm>
#include <span>

#include "base/fail.hpp"
#include "format/scaling.hpp"

namespace turnout::format {

void CodedRows::read(i64 row, PlainRow& plain) const {
  read_scales(row, plain);
  codes_.read_bytes(row, plain.codes.data());
  if (!global_scales_ && codes_.dtype() == DType::UInt8) {
    for (u8& code : std::span(plain.codes).first(codes_.width())) code ^= kInt8Offset;
  }
}

void CodedRows::read_scales(i64 row, PlainRow& plain) const {
  if (!global_scales_) {
    scales_.read_floats(row, CodeType::Int8, plain.scales.data());
    if (is_finite(largest_magnitude(plain.scales))) return;
    const auto bad = std::ranges::find_if_not(plain.scales, is_finite);
    fail(ErrorCode::InvalidArgument, name_, ": the scale at ",
         scales_.place(row, bad - plain.scales.begin()), " is ", describe(*bad),
         "; scales must be finite in float32");
  }
  scales_.read_bytes(row, plain.e4m3_scales.data());
  if (const auto bad = std::ranges::find_if(plain.e4m3_scales, is_e4m3_nan);
      bad != plain.e4m3_scales.end()) {
    fail(ErrorCode::InvalidArgument, name_, ": the scale at ",
         scales_.place(row, bad - plain.e4m3_scales.begin()), " is NaN (byte ",
         *bad == 0x7f ? "0x7f" : "0xff", "); scales must be finite");
  }
  global_scales_->read_floats(row, CodeType::E2M1, &plain.global_scale);
  if (!is_finite(plain.global_scale)) {
    fail(ErrorCode::InvalidArgument, name_, ": the global scale of ", codes_.row_name(row), " is ",
         describe(plain.global_scale), "; it must be finite in float32");
  }
}

}  // namespace turnout::format
