// A line is a channel of one signal. Its constants are alpha and beta.
#pragma once
#include "host/reduction_functor.h"
#include "ops/audio/snake.h"

namespace bt {

template <typename V>
BT_FN void hold_coil(BT_LOCAL Line<V>& line) {
  const math::Coil<V> coil = math::coil_of(line.given[0], line.given[1]);
  line.held[0] = coil.rate.high, line.held[1] = coil.rate.low, line.held[2] = coil.gain, line.held[3] = coil.swing;
}

template <typename V>
BT_FN math::Coil<V> held_coil(BT_LOCAL const Line<V>& line) {
  return {{line.held[0], line.held[1]}, line.held[2], line.held[3]};
}

struct Snake {
  BT_CONST int kInputs = 1, kConstants = 2, kOutputs = 1, kResults = 0, kPasses = 1, kStyle = kPlain;
  static BT_FN constexpr int terms(int) { return 0; }
  BT_VISIT { e.out[0] = math::snake(e.in[0], held_coil(line)); }
  BT_SETTLE {
    if (pass == 0) hold_coil(line);
  }
};
BT_LINES_BOTH_WAYS(Snake)

// From grad and x. The mode says whether alpha serves as beta too.
struct SnakeBackward {
  BT_CONST int kInputs = 2, kConstants = 2, kOutputs = 1, kResults = 2, kPasses = 1, kStyle = kPlain;
  static BT_FN constexpr int terms(int) { return 2; }
  BT_VISIT {
    const math::SnakeGradients<V> g = math::snake_gradients(e.in[0], e.in[1], held_coil(line));
    e.out[0] = g.x, e.term[0] = g.alpha, e.term[1] = g.beta;
  }
  BT_SETTLE {
    if (pass == 0) return hold_coil(line);
    const math::SnakeGradients<V> g = math::snake_totals(line.total[0], line.total[1], line.held[2], args.mode[0] != 0);
    line.result[0] = g.alpha, line.result[1] = g.beta;
  }
};
BT_LINES_BOTH_WAYS(SnakeBackward)

}  // namespace bt
