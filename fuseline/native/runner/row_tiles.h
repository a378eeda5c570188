// Runs a phase on the calling thread alone, while the other threads run it on other rows.
#pragma once
#include "runner/team.h"

namespace fl {

FL_INLINE void run_alone(void (*phase)(const i64*, const Team&), const i64* args, const Team& team) {
  Counter taken{};
  Team alone = team;
  alone.index = 0, alone.count = 1, alone.taken = &taken;
  phase(args, alone);
}

}  // namespace fl
