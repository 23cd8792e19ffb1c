#pragma once

#include <deque>

#include "client/cluster_client.h"
#include "client/gpu_worker.h"

namespace ctxmem {

// How many blocks of finished calls had each Status.
using Outcomes = std::array<std::atomic<uint64_t>, static_cast<size_t>(Status::kCancelled) + 1>;

// One request of the caller's, for any number of blocks. Several threads may run it together. The
// first makes a plan, which gives each node a batch. All then work on the batches, each on a
// connection of its own, and the last to finish makes new plans for the blocks that have failed.
// Once the call is done, nothing touches the caller's memory.
class Call {
 public:
  struct Target {
    std::string space;
    uint32_t block_bytes;
    std::vector<Key> keys;
    Steady::time_point deadline;
  };

  Call(const Call&) = delete;
  Call& operator=(const Call&) = delete;
  virtual ~Call() = default;

  // How many threads it can keep busy.
  virtual size_t width() const { return 1; }
  // `entered` runs once the call cannot finish without this thread. If the caller's memory is on a
  // GPU, each thread brings its `gpu`.
  void run(ClusterClient& cluster, const std::function<void()>& entered = {},
           GpuWorker* gpu = nullptr);
  // Has the final statuses added to `outcomes`. It must be called before the call runs.
  void count_in(std::shared_ptr<Outcomes> outcomes) { outcomes_ = std::move(outcomes); }
  // Starts no more windows. Those that are under way finish.
  void cancel(Status why = Status::kCancelled);
  // Whether it may still start windows.
  bool going();
  // Returns whether the call is done.
  bool wait_until(Steady::time_point limit);

  // Valid once it is done.
  const std::vector<Status>& statuses() const { return statuses_; }
  const std::vector<uint32_t>& sizes() const { return sizes_; }

 protected:
  struct Range {
    size_t first;
    size_t end;
  };

  // The blocks that go to or come from one node.
  struct NodeBatch {
    explicit NodeBatch(std::shared_ptr<ConnectionPool> to) : pool(std::move(to)) {}
    void add(Range blocks) EXCLUDES(mutex);
    void put_back(Range blocks) EXCLUDES(mutex);
    bool empty() EXCLUDES(mutex);
    // Takes blocks off the first range.
    void advance(size_t blocks) REQUIRES(mutex);

    const std::shared_ptr<ConnectionPool> pool;
    Mutex mutex;
    std::deque<Range> ranges GUARDED_BY(mutex);
    std::atomic<Status> stopped = Status::kOk;
  };

  explicit Call(Target target);

  // Adds batches, or does the whole call.
  virtual void plan(ClusterClient& cluster) = 0;
  // Moves the batch's windows for as long as there are any and going(batch) holds. If the node
  // evicts the connection or its link fails, the unfinished window must stay in the batch.
  virtual void transfer(NodeBatch& /*batch*/, Connection& /*connection*/, GpuWorker* /*gpu*/) {}
  // Adds batches for what the `ended` ones have left, if another node can do better.
  virtual void plan_again(ClusterClient& /*cluster*/, const std::deque<NodeBatch>& /*ended*/) {}
  // Runs once, as it becomes done.
  virtual void finishing() {}

  NodeBatch& batch_for(const std::shared_ptr<ConnectionPool>& pool);
  bool going(const NodeBatch& batch) { return going() && batch.stopped == Status::kOk; }
  // Blocks that have no status yet will get this one.
  void stop(Status why);
  std::vector<Key> keys(size_t first, size_t count) const;

  static constexpr Status kPending = Status::kWanted;
  const Target target_;
  std::vector<Status> statuses_;
  std::vector<uint32_t> sizes_;

 private:
  void or_miss(const auto& step);
  void run_batches(size_t arrival, GpuWorker* gpu);
  Status retry_failed(ClusterClient& cluster, GpuWorker* gpu);
  void finish(Status for_the_rest) REQUIRES(mutex_);

  std::shared_ptr<Outcomes> outcomes_;
  std::once_flag planned_;
  std::deque<NodeBatch> batches_;
  Mutex mutex_;
  CondVar finished_;
  std::atomic<Status> stopped_ = Status::kOk;
  size_t runners_ GUARDED_BY(mutex_) = 0;
  size_t arrivals_ GUARDED_BY(mutex_) = 0;
  bool retrying_ GUARDED_BY(mutex_) = false;
  bool done_ GUARDED_BY(mutex_) = false;
};

// A call that moves payload.
class Transfer : public Call {
 public:
  size_t width() const override;

 protected:
  Transfer(Target target, Layout layout) : Call(std::move(target)), layout_(std::move(layout)) {}
  size_t blocks_per_window(size_t connections) const;

  const Layout layout_;
};

}  // namespace ctxmem
