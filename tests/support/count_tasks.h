// Included ahead of every kernel and driver, this prints how many tasks each phase has for how many threads.
#include "runner/team.h"

extern "C" int dprintf(int file, const char* format, ...);

namespace fl {

inline i64 counted(const Team& team, i64 tasks) {
  if (team.index == 0) dprintf(1, "tasks %lld %lld\n", tasks, team.count);
  return tasks;
}

struct CountedQueue : TaskQueue {
  CountedQueue(const Team& team, i64 tasks) : TaskQueue{team, counted(team, tasks)} {}
};

}  // namespace fl

#define share(team, tasks) share(team, counted(team, tasks))
#define TaskQueue CountedQueue
