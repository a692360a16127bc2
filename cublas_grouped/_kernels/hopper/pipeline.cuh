// The two queues in shared memory between the roles of a Hopper kernel: tiles and stages.
// Each block of a cluster has its own copy at the same address, and they move in step.
//
// A signal that reaches a block which has left kills the context. So each writer drains its queue
// before it leaves. A relaxed cluster barrier would not do: it overtakes signals on their way.
//
// A signal also overtakes the warp's own loads from shared memory, which may be queued behind its
// copies and stores. So a warp releases a slot only after it has used what it loaded from there.
// tests/machine_code.py checks that the compiler has kept to this.
#pragma once
#include "hopper/ptx.cuh"
#include "hopper/shape.cuh"

constexpr u32 kClusterBlocks = 2;
constexpr u16 kAllBlocks = (1 << kClusterBlocks) - 1;
constexpr u32 kConsumerWarps = 4 * kConsumers;
constexpr u32 kGatherers = kIsScaled || kGathered != Gathered::none ? 2 : 0;  // warps in a block
constexpr u32 kWriters = 1 + kGatherers;

__device__ inline u32 block_rank() { return blockIdx.x % kClusterBlocks; }

// Carries tiles from the scheduler, in block 0, to all blocks.
template <class Tile>
struct TileQueue {
  static constexpr u32 kWords = sizeof(Tile) / sizeof(uint4);
  static constexpr u32 kSlots = 5;  // the tile that the consumers are on, and four to come

  Tile tiles[kSlots];
  Barrier full[kSlots], empty[kSlots];
  Barrier wanted;  // the producer is near the end of its tile

  __device__ void init() {
    for (u32 slot = 0; slot < kSlots; ++slot) {
      full[slot].init(1);
      empty[slot].init(kClusterBlocks * (kConsumerWarps + kWriters));
    }
    wanted.init(1);
  }

  // By the scheduler's whole warp. Tiles are numbered from 0 within the cluster.
  __device__ void push(u32 number, const Tile& tile) {
    const u32 slot = number % kSlots;
    if (number >= kSlots) empty[slot].wait(number / kSlots - 1);
    if (const u32 rank = lane_id(); rank < kClusterBlocks) {
      full[slot].arrive_in_block_expecting(rank, sizeof(Tile));
#pragma unroll
      for (u32 i = 0; i < kWords; ++i) {
        store_in_block(rank, shared_address(&tiles[slot]) + i * sizeof(uint4),
                       reinterpret_cast<const uint4*>(&tile)[i], full[slot]);
      }
    }
  }

  // By one thread of the producer, once a tile.
  __device__ void want_next() {
    if (block_rank() == 0) wanted.arrive();
  }

  // By the scheduler, once it has pushed the empty tile `last`, which nobody releases. Waits until
  // all have released the tiles before it.
  __device__ void drain(u32 last) {
    for (u32 number = last - min(last, kSlots - 1); number < last; ++number) {
      empty[number % kSlots].wait(number / kSlots);
    }
  }

  // By each producer, gatherer and consumer warp as a whole, when it is done with the tile before.
  // Only now is that one released: at once, the scheduler could overwrite it before it was read.
  __device__ Tile pop(u32 number) {
    __syncwarp();
    if (number > 0 && lane_id() == 0) empty[(number - 1) % kSlots].arrive_in_block(0);

    const u32 slot = number % kSlots;
    full[slot].wait(number / kSlots);
    uint4 words[kWords];
#pragma unroll
    for (u32 i = 0; i < kWords; ++i) {
      const uint4 word = load_shared(shared_address(&tiles[slot]) + i * sizeof(uint4));
      words[i] = {uniform(word.x), uniform(word.y), uniform(word.z), uniform(word.w)};
    }
    return reinterpret_cast<const Tile&>(words);
  }
};

// A stage holds the operands of one block of k. Stages vary in size and are laid end to end in a
// ring, so a short tile, which waits on memory, has up to 12 in flight where a full one has 4.
struct StageRing {
  static constexpr u32 kBytes = kRingBytes;
  static constexpr u32 kSlots = 16;
  static constexpr u32 kMinStageBytes = kBytes / (kSlots - 1);  // space runs out before slots do

  Barrier full[kSlots], empty[kSlots];
  u32 positions[kWriters][kSlots];  // where each stage starts, counted without wrapping

  // A warp releases a stage once in each block, or else `by_all_lanes` in its own. A quantized one
  // needs that: racecheck follows a bulk copy, and accepts no other lane's release of what a lane
  // read.
  __device__ void init(bool by_all_lanes) {
    for (u32 slot = 0; slot < kSlots; ++slot) {
      full[slot].init(1 + kGatherers * kWarp);
      empty[slot].init((kClusterBlocks + (by_all_lanes ? kWarp - 1 : 0)) * kConsumerWarps);
    }
  }
};

// The producer and the consumers place the same sequence of sizes, so they agree on each address.
class StageCursor {
 protected:
  __device__ StageCursor(StageRing& ring, u32 base) : ring_(ring), base_(base) {}

  __device__ u32 place(u32 bytes) {
    if (end_ + bytes > StageRing::kBytes) end_ = 0;
    end_ += bytes;
    return end_ - bytes;
  }

  StageRing& ring_;
  const u32 base_;
  u32 end_ = 0;     // of the latest stage
  u32 placed_ = 0;  // stages so far
};

class StageWriter : StageCursor {
 public:
  struct Stage {
    u32 address;
    Barrier& full;
  };

  __device__ StageWriter(StageRing& ring, u32 base, u32 writer)
      : StageCursor(ring, base), writer_(writer) {}

  // Waits until the consumers of all blocks have released the stages that lie in the way.
  __device__ Stage acquire(u32 bytes) {
    const u32 offset = place(bytes);
    if (offset == 0) lap_ += StageRing::kBytes;
    const u32 position = lap_ + offset;
    while (released_ != placed_ &&
           position + bytes - ring_.positions[writer_][released_ % kSlots] > StageRing::kBytes) {
      wait_for_oldest();
    }
    const u32 slot = placed_++ % kSlots;
    ring_.positions[writer_][slot] = position;
    return {base_ + offset, ring_.full[slot]};
  }

  __device__ void drain() {
    while (released_ != placed_) wait_for_oldest();
  }

 private:
  static constexpr u32 kSlots = StageRing::kSlots;

  __device__ void wait_for_oldest() {
    ring_.empty[released_ % kSlots].wait(released_ / kSlots);
    ++released_;
  }

  const u32 writer_;
  u32 lap_ = 0, released_ = 0;
};

class StageReader : StageCursor {
 public:
  __device__ StageReader(StageRing& ring, u32 base) : StageCursor(ring, base) {}

  // Waits for the next stage, and returns its address.
  __device__ u32 acquire(u32 bytes) {
    ring_.full[placed_ % StageRing::kSlots].wait(placed_ / StageRing::kSlots);
    ++placed_;
    return base_ + place(bytes);
  }

  // Releases the stage acquired `age` stages before the latest. By each warp as a whole.
  __device__ void release(u32 age, bool by_all_lanes = false) {
    Barrier& empty = ring_.empty[(placed_ - 1 - age) % StageRing::kSlots];
    if (by_all_lanes) empty.arrive();
    const u32 rank = lane_id();
    if (rank < kClusterBlocks && !(by_all_lanes && rank == block_rank()))
      empty.arrive_in_block(rank);
  }
};

// In place of both of those, where all stages take the room of the largest. That saves the many
// instructions for which a product that is as quick as its operands' arrival has no time.
template <u32 kStageBytes>
class EvenStages {
 public:
  __device__ EvenStages(StageRing& ring, u32 base) : ring_(ring), base_(base) {}

 protected:
  static constexpr u32 kCount = StageRing::kBytes / kStageBytes;
  static_assert(kCount <= StageRing::kSlots);

  // Returns the address of the stage that it leaves.
  __device__ u32 advance() {
    latest_ = slot_;
    if (++slot_ == kCount) slot_ = 0, ++lap_;
    return base_ + latest_ * kStageBytes;
  }

  StageRing& ring_;
  const u32 base_;
  u32 slot_ = 0, latest_ = 0, lap_ = 0;
};

template <u32 kStageBytes>
struct EvenWriter : EvenStages<kStageBytes> {
  __device__ EvenWriter(StageRing& ring, u32 base, u32) : EvenStages<kStageBytes>(ring, base) {}

  __device__ StageWriter::Stage acquire(u32) {
    Barrier& full = this->ring_.full[this->slot_];
    this->ring_.empty[this->slot_].wait(this->lap_ - 1);  // at once in the first
    return {this->advance(), full};
  }

  __device__ void drain() {
    for (u32 i = 0; i < this->kCount; ++i) acquire(0);
  }
};

// All lanes release a stage.
template <u32 kStageBytes>
struct EvenReader : EvenStages<kStageBytes> {
  __device__ EvenReader(StageRing& ring, u32 base)
      : EvenStages<kStageBytes>(ring, base),
        in_other_block_(pinned(in_block(1 - block_rank(), ring.empty[0].address()))) {}

  __device__ u32 acquire(u32) {
    this->ring_.full[this->slot_].wait(this->lap_);
    return this->advance();
  }

  __device__ void release(u32 age = 0) {
    const u32 slot = this->latest_ + (this->latest_ < age ? this->kCount : 0) - age;
    this->ring_.empty[slot].arrive();
    if (lane_id() == 0) Barrier::arrive_at(in_other_block_ + slot * sizeof(Barrier));
  }

 private:
  const u32 in_other_block_;
};
