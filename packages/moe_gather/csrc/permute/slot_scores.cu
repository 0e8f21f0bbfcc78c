#include "permute/slot_scores.h"

#include "oprack/launch.cuh"

namespace oprack {

void launch_slot_scores(const Gpu& gpu, const SlotScores& step) {
  launch_each(gpu, step.steps(), step);
}

void launch_score_gradient(const Gpu& gpu, int64_t slots, const ScoreGradient& step) {
  launch_each(gpu, slots, step);
}

}  // namespace oprack
