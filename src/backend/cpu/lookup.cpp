#include "backend/cpu/lookup.hpp"

#include "base/parallel.hpp"

namespace turnout::cpu {

void look_up(const backend::Lookup& lookup) {
  constexpr i64 kTokensPerTask = 16;
  const i64 steps = lookup.row_steps();
  for_each_block(lookup.tokens, kTokensPerTask, [&](i64 begin, i64 end) {
    quant::with_element(lookup.table.layout.encoding.element, [&]<quant::Element kElement>() {
      for (i64 token = begin; token < end; ++token) {
        for (i64 step = 0; step < steps; ++step)
          backend::look_up_step<kElement>(lookup, token, step);
      }
    });
  });
}

}  // namespace turnout::cpu
