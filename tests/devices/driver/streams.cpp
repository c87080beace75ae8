// Streams, events and capture. Work runs only when something waits for it.

#include <chrono>
#include <thread>

#include "state.h"

namespace stand_in {
namespace {

using Clock = std::chrono::steady_clock;

// One recording of an event: it has happened once its stream has finished `position` items.
struct Mark {
  std::shared_ptr<Stream> stream;
  uint64_t position;
  Clock::time_point time;
};

struct Event : Object {
  bool has_timing;
  std::shared_ptr<Mark> mark;
};

struct Capture {
  std::thread::id thread;
  CUstreamCaptureMode mode;
  bool is_invalidated;
};

std::map<const Stream *, Capture> captures;
thread_local CUstreamCaptureMode thread_capture_mode = CU_STREAM_CAPTURE_MODE_GLOBAL;

std::shared_ptr<Stream> find_stream(CUstream handle) {
  bool is_legacy = !handle || handle == CU_STREAM_LEGACY;
  return is_legacy ? context_of(current_gpu()).legacy_stream : find<Stream>(handle);
}

// A collective that the other processes have not reached.
struct Stalled {};

// A fault ends all work in its context, and every later call there reports it.
void advance(Stream &stream, uint64_t position) {
  DeviceAccess access;
  CUresult &sticky = context_of(stream.gpu).sticky;
  while (stream.finished < position) {
    std::function<void()> work = std::move(stream.pending.front());
    stream.pending.pop_front();
    ++stream.finished;
    try {
      if (sticky == CUDA_SUCCESS)
        work();
    } catch (const Failure &failure) {
      sticky = failure.result;
    } catch (const Stalled &) {
      stream.pending.push_front(std::move(work));
      --stream.finished;
      throw;
    }
  }
}

void run_until(Stream &stream, uint64_t position) {
  try {
    advance(stream, position);
  } catch (const Stalled &) {
    violate(CUDA_ERROR_UNKNOWN, "it blocks behind a collective, which may never finish");
  }
}

void finish(Stream &stream) { run_until(stream, stream.finished + stream.pending.size()); }

void report_fault() {
  if (CUresult sticky = context_of(current_gpu()).sticky; sticky != CUDA_SUCCESS)
    throw Failure{sticky};
}

[[noreturn]] void ruin(Capture &capture, const char *rule) {
  capture.is_invalidated = true;
  violate(CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED, rule);
}

} // namespace

// What is captured is not run, and the stand-in makes no graph of it.
void enqueue(CUstream handle, std::function<void()> work) {
  auto stream = find_stream(handle);
  if (!captures.count(stream.get()))
    stream->pending.push_back(std::move(work));
}

void finish_all_streams() {
  finish(*context_of(current_gpu()).legacy_stream);
  for (const auto &object : live_objects())
    if (auto *stream = dynamic_cast<Stream *>(object.get()); stream && stream->gpu == current_gpu())
      finish(*stream);
}

void check_unsafe_call() {
  if (thread_capture_mode == CU_STREAM_CAPTURE_MODE_RELAXED)
    return;
  for (auto &[stream, capture] : captures)
    if (capture.thread == std::this_thread::get_id()
            ? capture.mode != CU_STREAM_CAPTURE_MODE_RELAXED
            : capture.mode == CU_STREAM_CAPTURE_MODE_GLOBAL &&
                  thread_capture_mode == CU_STREAM_CAPTURE_MODE_GLOBAL)
      ruin(capture, "the call is unsafe during a capture");
}

extern "C" {

CUresult cuStreamCreate(CUstream *handle, unsigned flags) {
  API(kNeedsContext, {
    require(flags == CU_STREAM_NON_BLOCKING, "the stand-in has only non-blocking streams");
    *handle = static_cast<CUstream>(adopt(std::make_shared<Stream>(), "stream"));
  });
}

CUresult cuStreamDestroy(CUstream handle) {
  API(kNeedsContext | kCleansUp, {
    finish(*find<Stream>(handle));
    forget(handle);
  });
}

CUresult cuStreamSynchronize(CUstream handle) {
  API(kNeedsContext | kUnsafe, {
    auto stream = find_stream(handle);
    if (captures.count(stream.get()))
      ruin(captures.at(stream.get()), "the stream is being captured");
    finish(*stream);
    report_fault();
  });
}

CUresult cuStreamQuery(CUstream handle) {
  API(kNeedsContext | kUnsafe, {
    for (const auto &object : live_objects())
      if (auto *any = dynamic_cast<Stream *>(object.get()); any && any->gpu == current_gpu())
        try {
          advance(*any, any->finished + any->pending.size());
        } catch (const Stalled &) {
        }
    report_fault();
    if (!find_stream(handle)->pending.empty())
      throw Failure{CUDA_ERROR_NOT_READY};
  });
}

// For the stand-in of NCCL. The work is attempted until it returns true.
CUresult stand_in_enqueue(CUstream stream, bool (*attempt)(void *), void *work) {
  API(kNeedsContext, {
    enqueue(stream, [=] {
      if (!attempt(work))
        throw Stalled{};
    });
  });
}

// For the same. An empty range only asks for the current GPU.
CUresult stand_in_check_memory(const void *address, size_t size, int *gpu) {
  API(kNeedsContext, {
    *gpu = current_gpu();
    require(size == 0 || is_on_gpu(reinterpret_cast<uint64_t>(address), size, *gpu),
            "a collective's buffer is not in one allocation");
  });
}

CUresult cuStreamWaitEvent(CUstream stream, CUevent event, unsigned flags) {
  API(kNeedsContext, {
    require(flags == CU_EVENT_WAIT_DEFAULT, "the stand-in lacks the flags");
    if (auto mark = find<Event>(event)->mark)
      enqueue(stream, [mark] { advance(*mark->stream, mark->position); });
  });
}

CUresult cuEventCreate(CUevent *handle, unsigned flags) {
  API(kNeedsContext, {
    require((flags & ~CU_EVENT_DISABLE_TIMING) == 0, "the stand-in lacks the flags");
    auto event = std::make_shared<Event>();
    event->has_timing = !(flags & CU_EVENT_DISABLE_TIMING);
    *handle = static_cast<CUevent>(adopt(event, "event"));
  });
}

CUresult cuEventDestroy(CUevent handle) {
  API(kNeedsContext | kCleansUp, { forget(find<Event>(handle).get()); });
}

CUresult cuEventRecord(CUevent event, CUstream handle) {
  API(kNeedsContext, {
    auto stream = find_stream(handle);
    require(!captures.count(stream.get()), "the stand-in cannot capture events");
    auto mark = std::make_shared<Mark>();
    mark->stream = stream;
    mark->position = stream->finished + stream->pending.size() + 1;
    find<Event>(event)->mark = mark;
    enqueue(handle, [recorded = std::weak_ptr(mark)] {
      if (auto live = recorded.lock())
        live->time = Clock::now();
    });
  });
}

CUresult cuEventSynchronize(CUevent event) {
  API(kNeedsContext | kUnsafe, {
    if (auto mark = find<Event>(event)->mark)
      run_until(*mark->stream, mark->position);
    report_fault();
  });
}

CUresult cuEventElapsedTime(float *milliseconds, CUevent start, CUevent end) {
  API(kNeedsContext, {
    for (CUevent handle : {start, end}) {
      auto event = find<Event>(handle);
      require(event->has_timing && event->mark, "an event has no timing, or was never recorded",
              CUDA_ERROR_INVALID_HANDLE);
      require(event->mark->stream->finished >= event->mark->position, "an event has not happened",
              CUDA_ERROR_NOT_READY);
    }
    auto elapsed = find<Event>(end)->mark->time - find<Event>(start)->mark->time;
    *milliseconds = std::chrono::duration<float, std::milli>(elapsed).count();
  });
}

CUresult cuThreadExchangeStreamCaptureMode(CUstreamCaptureMode *mode) {
  API(kNeedsContext | kCleansUp, { std::swap(*mode, thread_capture_mode); });
}

CUresult cuStreamBeginCapture(CUstream handle, CUstreamCaptureMode mode) {
  API(kNeedsContext, {
    Capture capture{std::this_thread::get_id(), mode, false};
    require(captures.emplace(find<Stream>(handle).get(), capture).second,
            "the stream is already being captured", CUDA_ERROR_ILLEGAL_STATE);
  });
}

CUresult cuStreamEndCapture(CUstream handle, CUgraph *graph) {
  API(kNeedsContext, {
    auto ended = captures.extract(find<Stream>(handle).get());
    require(!ended.empty(), "the stream is not being captured", CUDA_ERROR_ILLEGAL_STATE);
    *graph = nullptr;
    if (ended.mapped().is_invalidated)
      throw Failure{CUDA_ERROR_STREAM_CAPTURE_INVALIDATED};
  });
}

} // extern "C"
} // namespace stand_in
