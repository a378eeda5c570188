// Shares the row tiles of a kernel among the threads. The shape alone fixes the tiles, and no phase's result
// depends on how many threads run it, so neither does the kernel's.
#pragma once
#include "runner/team.h"

namespace fl {

using PhaseFunction = void (*)(const i64* args, const Team& team);

// A tile that several threads compute. Each of its phases is cut into equal parts, which they take in order.
// A thread waits only for parts that another has started, so any one of them can finish the tile alone.
struct SharedTile {
  static constexpr i64 MOST_PARTS = 16;
  Counter started, finished;     // parts, counted through all phases
  Counter taken[2][MOST_PARTS];  // Team::taken, in even phases and in odd ones

  template <class RunPhase> FL_INLINE void help(const Team& team, i64 phases, i64 parts, RunPhase run_phase) {
    for (i64 at; (at = __atomic_fetch_add(&started.value, 1, __ATOMIC_RELAXED)) < phases * parts;) {
      const i64 phase = at / parts;
      wait_until(finished, phase * parts);
      Team sharers = team;
      sharers.index = at % parts, sharers.count = parts, sharers.taken = taken[phase % 2];
      taken[(phase + 1) % 2][sharers.index].value = 0;
      run_phase(phase, sharers);
      __atomic_fetch_add(&finished.value, 1, __ATOMIC_RELEASE);
    }
  }
};
static_assert(sizeof(SharedTile) <= ROW_TILE_STATE_BYTES);

// Calls run(tile, phase, images, sharers) for all phases of all tiles. The phases have the scratch below
// `start` to themselves. Above it lie the state of a shared tile, and then the images between the phases.
template <class Run>
FL_INLINE void run_row_tiles(const Team& team, i64 tiles, i64 phases, i64 start, Run run) {
  if (tiles <= 0) return;
  char* const own = team.scratch + start;
  if (const i64 parts = lesser(team.count / tiles, SharedTile::MOST_PARTS); parts > 1) {
    const i64 tile = team.index / parts;
    if (tile >= tiles) return;
    SharedTile& shared = shared_state<SharedTile>(team, tile, own);
    return shared.help(team, phases, parts, [&](i64 phase, const Team& sharers) {
      run(tile, phase, (char*)&shared + ROW_TILE_STATE_BYTES, sharers);
    });
  }
  TaskQueue queue{team, tiles};
  for (i64 tile; (tile = queue.take()) >= 0;)
    for (i64 phase = 0; phase < phases; ++phase) {
      Counter taken{};
      Team alone = team;
      alone.index = 0, alone.count = 1, alone.taken = &taken;
      run(tile, phase, own + ROW_TILE_STATE_BYTES, alone);
    }
}

}  // namespace fl
