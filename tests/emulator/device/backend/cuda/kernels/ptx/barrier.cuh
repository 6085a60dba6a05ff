#pragma once

#include "backend/cuda/kernels/ptx/arch.cuh"
#include "backend/cuda/kernels/ptx/shared.cuh"

namespace turnout::ptx {

class alignas(8) Barrier {
 public:
  void init(int arrivals) {
    phase_ = 0;
    arrivals_ = pending_ = arrivals;
    bytes_ = 0;
  }

  void arrive() { count(1, 0); }
  static void arrive_at(u32 address) { at(address).arrive(); }
  void arrive_expecting(u32 bytes) { count(1, bytes); }
  void receive(u32 bytes) { count(0, -bytes); }

  void arrive_after_copies() {
    emulator::finish_copies();
    arrive();
  }

  void wait(u32 parity) { emulator::wait_while(&phase_, parity); }
  static void wait_at(u32 address, u32 parity) { at(address).wait(parity); }

  u32 address() const { return shared_address(this); }
  static Barrier& at(u32 address) { return *reinterpret_cast<Barrier*>(shared_bytes(address, 8)); }

 private:
  void count(int arrivals, int bytes) {
    if (phase_ > 1) emulator::fault("a barrier was used before it was initialized");
    if (pending_ < arrivals) emulator::fault("a barrier had too many arrivals");
    pending_ -= arrivals;
    bytes_ += bytes;
    if (pending_ > 0 || bytes_ != 0) return;
    pending_ = arrivals_;
    phase_ ^= 1;
  }

  u8 phase_;
  i64 arrivals_ : 16;
  i64 pending_ : 16;
  i64 bytes_ : 24;
};

template <int kThreads>
void sync_first_threads() {
  emulator::sync_first(kThreads);
}

// Turns change only the speed.
inline void wait_for_turn(int /*group*/) {}
inline void give_turn(int /*group*/) {}

/// Launches never overlap here.
inline void wait_for_predecessor() {}
inline void launch_dependents() {}

}  // namespace turnout::ptx
