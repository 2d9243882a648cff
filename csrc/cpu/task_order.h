// Lets tasks of parallel_tasks() add to the same memory in a fixed order. Each task goes through numbered stages, from
// high to low, and may wait until an earlier task has passed a stage. Tasks are handed out in order, so the earliest
// can always run.
#pragma once
#include <sched.h>

#include "cpu/threads.h"

namespace bt::cpu {

class TaskOrder {
 public:
  BT_FN explicit TaskOrder(i64 tasks) : passed_(tasks) {
    for (i64 task = 0; task < tasks; ++task) passed_[task] = INT64_MAX;
  }
  BT_FN ~TaskOrder() = default;

  // When this ends, by an exception too, its task is past every stage.
  class Task {
   public:
    BT_FN Task(const TaskOrder& turns, i64 task) : passed_(turns.passed_), task_(task) {}
    BT_FN ~Task() { pass(INT64_MIN); }

    BT_FN void pass(i64 stage) const { __atomic_store_n(passed_ + task_, stage, __ATOMIC_RELEASE); }
    BT_FN void wait_for(i64 earlier, i64 stage) const {
      while (__atomic_load_n(passed_ + earlier, __ATOMIC_ACQUIRE) > stage) sched_yield();
    }

   private:
    i64* passed_;
    i64 task_;
  };

 private:
  Scratch<i64> passed_;
};

}  // namespace bt::cpu
