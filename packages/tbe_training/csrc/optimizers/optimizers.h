// The optimizers, each written once as a policy that steps one row. A row, wherever it is held, has
//   sum(f), mean(f)  of f(Element) over its columns, which change nothing; and
//   update(f)        which applies f(Element&) to each column and stores it. This comes last.
// `step` takes the row's own state, if the policy has one, and returns its new value.
#pragma once

#include <stdexcept>

#include "optimizers/step.h"
#include "tables/row_accessor.h"

namespace oprack {

// One column of a row: its gradient summed over the batch, its weight, and its optimizer state.
struct Element {
  float gradient, weight, first, second;
};

template <State kFirstIn, State kSecondIn = State::kNone>
struct Policy {
  static constexpr State kFirst = kFirstIn, kSecond = kSecondIn;
  static constexpr bool kHasFirst = kFirst == State::kPerElement;
  static constexpr bool kHasSecond = kSecond == State::kPerElement;
  static constexpr bool kHasRowState = kFirst == State::kPerRow || kSecond == State::kPerRow;
};

OPRACK_HOST_DEVICE float square(float x) { return x * x; }

// On the GPU these are within 2 ulp and take a tenth of the instructions of the exact forms. They
// read a subnormal `x` or `b` as zero, which any `eps` hides.
OPRACK_HOST_DEVICE float root(float x) {
#ifdef __CUDA_ARCH__
  asm("sqrt.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
#else
  return __builtin_sqrtf(x);
#endif
}
OPRACK_HOST_DEVICE float quotient(float a, float b) {
#ifdef __CUDA_ARCH__
  asm("rcp.approx.ftz.f32 %0, %0;" : "+f"(b));
  return a * b;
#else
  return a / b;
#endif
}

template <typename Row, typename Value>
OPRACK_HOST_DEVICE float norm(Row& row, const Value& value) {
  return root(row.sum([&](const Element& e) { return square(value(e)); }));
}

struct Sgd : Policy<State::kNone> {
  template <typename Row>
  OPRACK_HOST_DEVICE static float step(const Step& h, Row& row, float) {
    row.update([&](Element& e) { e.weight -= h.learning_rate * e.gradient; });
    return 0;
  }
};

struct Adagrad : Policy<State::kPerElement> {
  template <typename Row>
  OPRACK_HOST_DEVICE static float step(const Step& h, Row& row, float) {
    row.update([&](Element& e) {
      e.first += square(e.gradient);
      e.weight -= h.learning_rate * quotient(e.gradient, root(e.first) + h.eps);
    });
    return 0;
  }
};

struct RowwiseAdagrad : Policy<State::kPerRow> {
  template <typename Row>
  OPRACK_HOST_DEVICE static float step(const Step& h, Row& row, float state) {
    const auto gradient = [&](const Element& e) { return e.gradient + h.l2 * e.weight; };
    state += row.mean([&](const Element& e) { return square(gradient(e)); });
    const float rate = quotient(h.learning_rate, root(state) + h.eps);
    const float kept = 1 - h.learning_rate * h.decay;
    const auto stepped = [&](const Element& e) { return kept * e.weight - rate * gradient(e); };
    float shrink = 1;
    if (h.max_norm > 0) {
      const float length = norm(row, stepped);
      if (length > h.max_norm) shrink = quotient(h.max_norm, length);
    }
    row.update([&](Element& e) { e.weight = shrink * stepped(e); });
    return state;
  }
};

// Adam, with a second moment per element or per row. LAMB scales its step by a trust ratio.
template <State kSecondMoment, bool kLamb>
struct Adam : Policy<State::kPerElement, kSecondMoment> {
  template <typename Row>
  OPRACK_HOST_DEVICE static float step(const Step& h, Row& row, float state) {
    const auto blend = [](float old, float fresh, float share) {
      return (1 - share) * old + share * fresh;
    };
    if constexpr (kSecondMoment == State::kPerRow) {
      const float fresh = row.mean([](const Element& e) { return square(e.gradient); });
      state = blend(state, fresh, h.one_less_beta2);
    }
    // Advances the moments of `e`, and returns the direction of its step.
    const auto advance = [&](Element& e) {
      e.first = blend(e.first, e.gradient, h.one_less_beta1);
      e.second = kSecondMoment == State::kPerRow
                     ? state
                     : blend(e.second, square(e.gradient), h.one_less_beta2);
      return quotient(e.first * h.first_correction, root(e.second * h.second_correction) + h.eps) +
             h.decay * e.weight;
    };
    float rate = h.learning_rate;
    if constexpr (kLamb) {
      const float weights = norm(row, [](const Element& e) { return e.weight; });
      const float directions = norm(row, [&](Element e) { return advance(e); });
      rate *= weights == 0 || directions == 0 ? 1 : quotient(weights, directions);
    }
    row.update([&](Element& e) { e.weight -= rate * advance(e); });
    return state;
  }
};

struct Lars : Policy<State::kPerElement> {
  template <typename Row>
  OPRACK_HOST_DEVICE static float step(const Step& h, Row& row, float) {
    const float weights = norm(row, [](const Element& e) { return e.weight; });
    const float gradients = norm(row, [](const Element& e) { return e.gradient; });
    const float trust =
        weights == 0 || gradients == 0 ? 1 : h.eta * quotient(weights, gradients + h.l2 * weights);
    const float rate = h.learning_rate * trust;
    row.update([&](Element& e) {
      e.first = h.momentum * e.first + rate * (e.gradient + h.l2 * e.weight);
      e.weight -= e.first;
    });
    return 0;
  }
};

// Calls `body.operator()<Policy>()`. The numbers are those of `OPTIMIZERS` in _optimizers.py.
template <typename Body>
void dispatch_optimizer(int number, Body&& body) {
  if (number == 0) return body.template operator()<Sgd>();
  if (number == 1) return body.template operator()<RowwiseAdagrad>();
  if (number == 2) return body.template operator()<Adagrad>();
  if (number == 3) return body.template operator()<Adam<State::kPerElement, false>>();
  if (number == 4) return body.template operator()<Adam<State::kPerRow, false>>();
  if (number == 5) return body.template operator()<Adam<State::kPerElement, true>>();
  if (number == 6) return body.template operator()<Adam<State::kPerRow, true>>();
  if (number == 7) return body.template operator()<Lars>();
  throw std::invalid_argument("unknown optimizer number");
}

}  // namespace oprack
