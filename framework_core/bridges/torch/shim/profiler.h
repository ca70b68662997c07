/* The device's part in torch.profiler. profiling.py records the work, and this gives it to Kineto,
 * with the PyTorch op that was running when each piece was queued. */
#define USE_KINETO
#include <libkineto.h>
#include <output_base.h>
#include <torch/csrc/profiler/standalone/privateuse1_profiler.h>

#include <chrono>
#include <map>

#include "shim.h"

namespace shim {
namespace {

using libkineto::ActivityType, libkineto::GenericTraceActivity;

/* As in profiling.py. `moment` is `queued` on the steady clock; the other times are wall times. */
struct Work {
  const char *name; /* NULL after the last */
  int64_t is_copy, thread, queued, returned, start, end, device, stream, moment;
};

/* From this moment on, a thread ran the op with this correlation id, or none for 0. */
struct Turn {
  int64_t moment, op;
};

struct Thread {
  std::vector<int64_t> ops; /* the innermost last */
  std::vector<Turn> turns;
};

struct Session final : libkineto::IActivityProfilerSession {
  std::mutex lock;
  std::map<int64_t, Thread> threads;
  const Work *work = nullptr; /* which lasts until the next profile stops */

  void start() override { call_python("start_profile"); }
  void stop() override { work = reinterpret_cast<const Work *>(call_python("stop_profile")); }
  void pushCorrelationId(uint64_t op) override { turn(static_cast<int64_t>(op)); }
  void popCorrelationId() override { turn(0); }

  void turn(int64_t entered) {
    std::chrono::nanoseconds now = std::chrono::steady_clock::now().time_since_epoch();
    std::lock_guard held(lock);
    auto &[ops, turns] = threads[libkineto::systemThreadId()];
    if (entered) ops.push_back(entered);
    if (!entered && !ops.empty()) ops.pop_back();
    turns.push_back({now.count(), ops.empty() ? 0 : ops.back()});
  }

  int64_t op_of(const Work &piece) {
    std::lock_guard held(lock);
    const std::vector<Turn> &turns = threads[piece.thread].turns;
    auto next = std::partition_point(turns.begin(), turns.end(),
                                     [&](const Turn &x) { return x.moment <= piece.moment; });
    return next == turns.begin() ? 0 : next[-1].op;
  }

  void processTrace(libkineto::ActivityLogger &logger) override {
    processTrace(logger, nullptr, 0, 0);
  }

  void processTrace(libkineto::ActivityLogger &logger, libkineto::getLinkedActivityCallback find,
                    int64_t began, int64_t) override {
    static const auto &span = *new libkineto::TraceSpan(0, 0, "device-sdk");
    static int32_t id = 1 << 30; /* beyond those of PyTorch's ops and of other profilers */
    std::string type = c10::get_privateuse1_backend();
    std::vector<uint64_t> shown(device_count); /* a bit for each of the host's 64 streams */
    for (const Work *x = work; x && x->name; x++) {
      if (!shown[x->device]) {
        std::string label = type + ":" + std::to_string(x->device);
        logger.handleDeviceInfo({x->device, (1 << 22) + x->device, type, label}, began);
      }
      if (uint64_t bit = uint64_t{1} << x->stream; !(shown[x->device] & bit)) {
        std::string name = "stream " + std::to_string(x->stream);
        logger.handleResourceInfo({x->stream, x->stream, x->device, name}, began);
        shown[x->device] |= bit;
      }
      int64_t op = find ? op_of(*x) : 0;
      GenericTraceActivity activity(span, ActivityType::PRIVATEUSE1_RUNTIME,
                                    type + (x->is_copy ? " copy" : " launch"));
      activity.linked = op ? find(static_cast<int32_t>(op)) : nullptr;
      activity.flow.id = activity.id = ++id;
      activity.flow.type = libkineto::kLinkAsyncCpuGpu, activity.flow.start = true;
      activity.startTime = x->queued, activity.endTime = x->returned;
      activity.device = libkineto::processId();
      activity.resource = activity.threadId = static_cast<int32_t>(x->thread);
      activity.log(logger);

      activity.activityType =
          x->is_copy ? ActivityType::GPU_MEMCPY : ActivityType::CONCURRENT_KERNEL;
      activity.activityName = x->name;
      activity.flow.start = false;
      activity.startTime = x->start, activity.endTime = x->end;
      activity.device = static_cast<int32_t>(x->device);
      activity.resource = static_cast<int32_t>(x->stream);
      activity.log(logger);
    }
  }

  std::vector<std::string> errors() override { return {}; }
  std::unique_ptr<libkineto::DeviceInfo> getDeviceInfo() override { return nullptr; }
  std::vector<libkineto::ResourceInfo> getResourceInfos() override { return {}; }
  /* The logger has made copies. */
  std::unique_ptr<libkineto::CpuTraceBuffer> getTraceBuffer() override { return nullptr; }
};

struct Profiler final : libkineto::IActivityProfiler {
  using Types = std::set<ActivityType>;
  using Started = std::unique_ptr<libkineto::IActivityProfilerSession>;

  const std::string title = "device-sdk";
  const Types types = {ActivityType::PRIVATEUSE1_RUNTIME, ActivityType::CONCURRENT_KERNEL,
                       ActivityType::GPU_MEMCPY};

  const std::string &name() const override { return title; }
  const Types &availableActivities() const override { return types; }
  Started configure(const Types &wanted, const libkineto::Config &) override {
    return Started(wanted.count(ActivityType::CONCURRENT_KERNEL) ? new Session : nullptr);
  }
  Started configure(int64_t, int64_t, const Types &wanted,
                    const libkineto::Config &config) override {
    return configure(wanted, config);
  }
};

}  // namespace

void register_profiler() { torch::profiler::impl::RegisterPrivateUse1Profiler<Profiler>(); }

}  // namespace shim
