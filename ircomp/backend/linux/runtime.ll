; The part of every library that is not generated: contexts, memory and the thread pool.
; It is baseline code. generated.py says what generated code may call, cores.ll counts the cores,
; and runtime_ARCH.ll has what differs between architectures.

%Buffer = type { ptr, i64 }  ; data, capacity
%Event = type { i32, i32, [120 x i8] }  ; occurrences, sleepers; cache lines of its own
%Job = type {
  ptr, ptr,  ; 0, 1: task, closure
  i64,       ; 2: tasks not known to be finished
  i32,       ; 3: the status of a task that failed
  i32,       ; 4: the process of the caller that holds the pool, or zero
  ptr,       ; 5: that caller's context
  i64, i64,  ; 6, 7: the bytes of scratch that a task needs; the threads that take part
  i32,       ; 8: the process in which the workers run, or zero
  i64,       ; 9: the most threads that have taken part
  [56 x i8]
}
%Share = type {
  i64,       ; 0: tasks that nobody has claimed; may fall below zero
  i64, i64,  ; 1, 2: the first task, which its own thread takes, and the end, where others steal
  i32,       ; 3: 1 if a worker has been started for it
  [100 x i8]
}
; Libraries share a pool, so a change in its layout or its use needs a new name in runtime/pool.py.
%Pool = type {
  %Job,
  %Event, %Event, %Event,  ; 1, 2, 3: a job was posted, is finished, or has another number of threads
  [0 x %Share]             ; 4: one for each thread; the first is the caller's
}
%Thread = type {
  %Buffer,   ; 0: scratch
  ptr, i64,  ; 1, 2: context, and the number of its share
  i64,       ; 3: pthread_t, or zero
  i32,       ; 4: the process in which it was started, or zero
  [20 x i8]
}
%Context = type {
  ptr,             ; 0: pool
  i32, i1,         ; 1, 2: set to make the workers that it started leave; whether it started any
  i64, ptr,        ; 3, 4: the number of threads, and a %Thread each; the first is the caller
  ptr, ptr,        ; 5, 6: buffers, counters
  i32,             ; 7: variant
  i32,             ; 8: 0 between calls, 1 in a call, 2 in one that is cancelled
  [64 x i8],       ; Workers read the fields above, and only the caller uses those below.
  i32,             ; 10: the last call's status
  ptr, i64, i64,   ; 11, 12, 13: the format of the two sizes that it failed on, or null; the sizes
  ptr, ptr,        ; 14, 15: the function that watches calls, or null; its argument
  i64,             ; 16: when it was last asked, or the call began; zero until the first poll
  i64, i64,        ; 17, 18: the time at the last look, and the polls to skip before the next
  %Buffer          ; 19: what one launch leaves for the next of its dispatch
}
%Feature = type { i256, [16 x i8] }  ; bits of @rt.cpu, name

; assemble.py defines these for each library.
@rt.guard_pages = external constant i1
@rt.buffer_count = external constant i64
@rt.counter_count = external constant i64
@rt.state_count = external constant i64
@rt.messages = external constant i8
@rt.least_features = external constant %Feature
@rt.unfit = external global i8
@rt.unfit.room = external constant ptr
declare i32 @rt.best_variant()

; Symbols are not versioned, so none is used whose older versions behave differently, as those of
; pthread_cond_* and sched_getaffinity do.
declare i32 @asprintf(ptr, ptr, ...)
declare i32 @clock_gettime(i32, ptr)
declare void @free(ptr)
declare i32 @getpagesize()
declare i32 @getpid()
declare i32 @madvise(ptr, i64, i32)
declare ptr @memcpy(ptr, ptr, i64)
declare ptr @memset(ptr, i32, i64)
declare ptr @mmap(ptr, i64, i32, i32, i32, i64)
declare i32 @mprotect(ptr, i64, i32)
declare i32 @munmap(ptr, i64)
declare i32 @posix_memalign(ptr, i64, i64)
declare i32 @pthread_create(ptr, ptr, ptr, ptr)
declare i32 @pthread_join(i64, ptr)
declare i32 @sched_yield()
declare i32 @strcmp(ptr, ptr)
declare i64 @strlen(ptr)
declare i64 @syscall(i64, ...)

; Memory

define internal ptr @rt.allocate(i64 %bytes) nounwind uwtable {
  %place = alloca ptr
  %size = call i64 @llvm.umax.i64(i64 %bytes, i64 1)
  %error = call i32 @posix_memalign(ptr %place, i64 64, i64 %size)
  %failed = icmp ne i32 %error, 0
  %memory = load ptr, ptr %place
  %result = select i1 %failed, ptr null, ptr %memory
  ret ptr %result
}

define internal i64 @rt.round_up(i64 %number, i64 %unit) alwaysinline nounwind {
  %mask = sub i64 %unit, 1
  %raised = or i64 %number, %mask
  %next = add i64 %raised, 1
  %rest = and i64 %number, %mask
  %exact = icmp eq i64 %rest, 0
  %rounded = select i1 %exact, i64 %number, i64 %next
  ret i64 %rounded
}

; A buffer is a mapping of its own. One more page follows it, which may be a guard.
define internal void @rt.release(ptr %buffer) nounwind uwtable {
  %data = load ptr, ptr %buffer
  %capacity.at = getelementptr %Buffer, ptr %buffer, i64 0, i32 1
  %capacity = load i64, ptr %capacity.at
  store %Buffer zeroinitializer, ptr %buffer
  %empty = icmp eq ptr %data, null
  br i1 %empty, label %done, label %unmap
unmap:
  %page.32 = call i32 @getpagesize()
  %page = zext i32 %page.32 to i64
  %pages = call i64 @rt.round_up(i64 %capacity, i64 %page)
  %back = sub i64 %capacity, %pages
  %start = getelementptr i8, ptr %data, i64 %back
  %length = add i64 %pages, %page
  call i32 @munmap(ptr %start, i64 %length)
  br label %done
done:
  ret void
}

define internal i1 @rt.reserve(ptr %buffer, i64 %bytes) nounwind uwtable {
  %capacity.at = getelementptr %Buffer, ptr %buffer, i64 0, i32 1
  %capacity = load i64, ptr %capacity.at
  %guarded = load i1, ptr @rt.guard_pages
  %exact = icmp eq i64 %bytes, %capacity
  %roomy = icmp ule i64 %bytes, %capacity
  %fits = select i1 %guarded, i1 %exact, i1 %roomy
  br i1 %fits, label %done, label %resize
done:
  ret i1 true
resize:
  %resized = tail call i1 @rt.resize(ptr %buffer, i64 %bytes, i64 u0x100000)
  ret i1 %resized
}

; Like rt.reserve, but the contents are kept. Room for half as much again makes copying them rare.
define internal i1 @rt.extend(ptr %buffer, i64 %bytes) nounwind uwtable {
  %larger = alloca %Buffer
  %capacity.at = getelementptr %Buffer, ptr %buffer, i64 0, i32 1
  %capacity = load i64, ptr %capacity.at
  %guarded = load i1, ptr @rt.guard_pages
  %exact = icmp eq i64 %bytes, %capacity
  %roomy = icmp ule i64 %bytes, %capacity
  %fits = select i1 %guarded, i1 %exact, i1 %roomy
  br i1 %fits, label %done, label %grow
grow:
  %half = lshr i64 %bytes, 1
  %spare = select i1 %guarded, i64 0, i64 %half
  %wanted = add i64 %bytes, %spare
  store %Buffer zeroinitializer, ptr %larger
  ; A huge page is resident whole, which would add much to each of a model's many small caches.
  %mapped = call i1 @rt.resize(ptr %larger, i64 %wanted, i64 u0x2000000)
  br i1 %mapped, label %move, label %failed
move:
  %old = load ptr, ptr %buffer
  %new = load %Buffer, ptr %larger
  %data = extractvalue %Buffer %new, 0
  %kept = call i64 @llvm.umin.i64(i64 %capacity, i64 %bytes)
  call ptr @memcpy(ptr %data, ptr %old, i64 %kept)
  call void @rt.release(ptr %buffer)
  store %Buffer %new, ptr %buffer
  br label %done
done:
  ret i1 true
failed:
  ret i1 false
}

; From %huge.from bytes on, the buffer is made of huge pages.
define internal i1 @rt.resize(ptr %buffer, i64 %bytes, i64 %huge.from) nounwind uwtable {
  call void @rt.release(ptr %buffer)
  %absurd = icmp ugt i64 %bytes, u0x1000000000000
  br i1 %absurd, label %failed, label %map
map:
  %guarded = load i1, ptr @rt.guard_pages
  %page.32 = call i32 @getpagesize()
  %page = zext i32 %page.32 to i64
  %large = icmp uge i64 %bytes, %huge.from
  %unit = select i1 %large, i64 u0x200000, i64 %page
  %rounded = call i64 @rt.round_up(i64 %bytes, i64 %unit)
  %capacity = select i1 %guarded, i64 %bytes, i64 %rounded
  %pages = call i64 @rt.round_up(i64 %capacity, i64 %page)
  ; Huge pages need an aligned start: map one unit more, and give back what lies on either side.
  %spare = add i64 %pages, %unit
  %length = add i64 %spare, %page
  %mapped = call ptr @mmap(ptr null, i64 %length, i32 3, i32 34, i32 -1, i64 0)  ; private, anonymous
  %address = ptrtoint ptr %mapped to i64
  %refused = icmp eq i64 %address, -1
  br i1 %refused, label %failed, label %trim
trim:
  %aligned = call i64 @rt.round_up(i64 %address, i64 %unit)
  %before = sub i64 %aligned, %address
  %after = sub i64 %unit, %before
  %start = getelementptr i8, ptr %mapped, i64 %before
  %end = getelementptr i8, ptr %start, i64 %pages
  %rest = getelementptr i8, ptr %end, i64 %page
  call i32 @munmap(ptr %mapped, i64 %before)
  call i32 @munmap(ptr %rest, i64 %after)
  %back = sub i64 0, %capacity
  %data = getelementptr i8, ptr %end, i64 %back
  %capacity.at = getelementptr %Buffer, ptr %buffer, i64 0, i32 1
  store ptr %data, ptr %buffer
  store i64 %capacity, ptr %capacity.at
  br i1 %guarded, label %guard, label %advise
guard:
  call ptr @memset(ptr %data, i32 255, i64 %capacity)  ; Fresh zeros would hide a missing store.
  %error = call i32 @mprotect(ptr %end, i64 %page, i32 0)
  %protected = icmp eq i32 %error, 0
  ret i1 %protected
advise:
  %advice = select i1 %large, i32 14, i32 15  ; MADV_HUGEPAGE, MADV_NOHUGEPAGE
  call i32 @madvise(ptr %start, i64 %pages, i32 %advice)
  ret i1 true
failed:
  ret i1 false
}

; Events

define internal i64 @rt.nanoseconds(i32 %clock) alwaysinline nounwind {
  %time = alloca [2 x i64]
  call i32 @clock_gettime(i32 %clock, ptr %time)
  %fraction.at = getelementptr i64, ptr %time, i64 1
  %seconds = load i64, ptr %time
  %fraction = load i64, ptr %fraction.at
  %whole = mul i64 %seconds, 1000000000
  %now = add i64 %whole, %fraction
  ret i64 %now
}

define internal i64 @rt.clock() nounwind uwtable {
  %now = call i64 @rt.nanoseconds(i32 1)  ; CLOCK_MONOTONIC
  ret i64 %now
}

; Where the kernel gives no random bits, the time and the context's address still tell calls apart.
define internal i64 @rt.entropy(ptr %context) nounwind uwtable {
  %bits.at = alloca i64
  %now = call i64 @rt.clock()
  %address = ptrtoint ptr %context to i64
  %mixed = mul i64 %now, %address
  %spare = add i64 %mixed, %now
  store i64 %spare, ptr %bits.at
  %getrandom = load i64, ptr @rt.SYS_getrandom
  call i64 (i64, ...) @syscall(i64 %getrandom, ptr %bits.at, i64 8, i64 1)  ; GRND_NONBLOCK
  %bits = load i64, ptr %bits.at
  ret i64 %bits
}

; Return once the event has occurred other than `seen` times. Waking a thread costs more than a
; small job, so spin for 250 microseconds first. A polite thread offers its core meanwhile.
define internal void @rt.await(ptr %event, i32 %seen, i1 %polite) nounwind uwtable {
entry:
  %sleepers.at = getelementptr %Event, ptr %event, i64 0, i32 1
  br label %spin
spin:
  %turn = phi i32 [1, %entry], [%turn.next, %pause], [1, %early], [1, %offer], [1, %sleep]
  %since = phi i64 [0, %entry], [%since, %pause], [%began, %early], [%began, %offer], [%began, %sleep]
  %occurrences = load atomic i32, ptr %event acquire, align 4
  %waiting = icmp eq i32 %occurrences, %seen
  br i1 %waiting, label %pause, label %done
pause:
  call void @rt.pause()
  %turn.next = add i32 %turn, 1
  %more = icmp ult i32 %turn, 256
  br i1 %more, label %spin, label %look
look:
  %now = call i64 @rt.clock()
  %first = icmp eq i64 %since, 0
  %began = select i1 %first, i64 %now, i64 %since
  %spent = sub i64 %now, %began
  %late = icmp ugt i64 %spent, 250000
  br i1 %late, label %sleep, label %early
early:
  br i1 %polite, label %offer, label %spin
offer:
  call i32 @sched_yield()
  br label %spin
sleep:
  %futex = load i64, ptr @rt.SYS_futex
  atomicrmw add ptr %sleepers.at, i32 1 seq_cst
  call i64 (i64, ...) @syscall(i64 %futex, ptr %event, i32 128, i32 %seen, ptr null)  ; private wait
  atomicrmw sub ptr %sleepers.at, i32 1 seq_cst
  br label %spin
done:
  ret void
}

define internal void @rt.signal(ptr %event, i32 %most) nounwind uwtable {
  atomicrmw add ptr %event, i32 1 seq_cst
  %sleepers.at = getelementptr %Event, ptr %event, i64 0, i32 1
  %sleepers = load atomic i32, ptr %sleepers.at seq_cst, align 4
  %none = icmp eq i32 %sleepers, 0
  br i1 %none, label %done, label %wake
wake:
  %futex = load i64, ptr @rt.SYS_futex
  call i64 (i64, ...) @syscall(i64 %futex, ptr %event, i32 129, i32 %most)  ; private wake
  br label %done
done:
  ret void
}

; Cancelling. The status of a cancelled call is 2.

define internal void @rt.context_cancel(ptr %context) nounwind uwtable {
  %call.at = getelementptr %Context, ptr %context, i64 0, i32 8
  cmpxchg ptr %call.at, i32 1, i32 2 monotonic monotonic
  ret void
}

define internal void @rt.context_watch(ptr %context, ptr %watch, ptr %data) nounwind uwtable {
  %watch.at = getelementptr %Context, ptr %context, i64 0, i32 14
  %data.at = getelementptr %Context, ptr %context, i64 0, i32 15
  store ptr %watch, ptr %watch.at
  store ptr %data, ptr %data.at
  ret void
}

; Ask the watching function, if 200 ms have passed since the call began or since it was last asked.
; Even a coarse clock takes as long as a small task, so while that stands still, polls skip this.
define internal void @rt.ask(ptr %context) nounwind uwtable {
  %watch.at = getelementptr %Context, ptr %context, i64 0, i32 14
  %asked.at = getelementptr %Context, ptr %context, i64 0, i32 16
  %looked.at = getelementptr %Context, ptr %context, i64 0, i32 17
  %skips.at = getelementptr %Context, ptr %context, i64 0, i32 18
  %watch = load ptr, ptr %watch.at
  %unwatched = icmp eq ptr %watch, null
  br i1 %unwatched, label %done, label %look
look:
  %now = call i64 @rt.nanoseconds(i32 6)  ; CLOCK_MONOTONIC_COARSE
  %looked = load i64, ptr %looked.at
  %still = icmp eq i64 %now, %looked
  %skips = select i1 %still, i64 15, i64 0
  store i64 %now, ptr %looked.at
  store i64 %skips, ptr %skips.at
  %asked = load i64, ptr %asked.at
  %first = icmp eq i64 %asked, 0
  %since = select i1 %first, i64 %now, i64 %asked
  %waited = sub i64 %now, %since
  %due = icmp uge i64 %waited, 200000000
  %latest = select i1 %due, i64 %now, i64 %since
  store i64 %latest, ptr %asked.at
  br i1 %due, label %ask, label %done
ask:
  %data.at = getelementptr %Context, ptr %context, i64 0, i32 15
  %data = load ptr, ptr %data.at
  %answer = call i32 %watch(ptr %data)
  %continues = icmp eq i32 %answer, 0
  br i1 %continues, label %done, label %cancel
cancel:
  call void @rt.context_cancel(ptr %context)
  br label %done
done:
  ret void
}

define internal i32 @rt.poll(ptr %context, i1 %is_caller) alwaysinline nounwind {
  br i1 %is_caller, label %count, label %look
count:
  %skips.at = getelementptr %Context, ptr %context, i64 0, i32 18
  %skips = load i64, ptr %skips.at
  %fewer = sub i64 %skips, 1
  store i64 %fewer, ptr %skips.at
  %asks = icmp slt i64 %fewer, 0
  br i1 %asks, label %ask, label %look
ask:
  call void @rt.ask(ptr %context)
  br label %look
look:
  %call.at = getelementptr %Context, ptr %context, i64 0, i32 8
  %call = load atomic i32, ptr %call.at monotonic, align 4
  %status = and i32 %call, 2
  ret i32 %status
}

; The thread pool. It runs one job at a time, for whichever context holds it. A worker belongs to the
; context that first needed it, and ends with that, so no thread outlives the code that it runs.

@rt.common_pool = internal global ptr null

; Later contexts use this pool, which has 1024 shares and is all zeros at first.
define internal void @rt.use_pool(ptr %pool) nounwind uwtable {
  store atomic ptr %pool, ptr @rt.common_pool monotonic, align 8
  ret void
}

; Run a task, unless the call is cancelled.
define internal i32 @rt.run(ptr %context, i1 %is_caller, ptr %task, ptr %closure, i64 %number, ptr %scratch) alwaysinline nounwind {
  %cancelled = call i32 @rt.poll(ptr %context, i1 %is_caller)
  %wanted = icmp eq i32 %cancelled, 0
  br i1 %wanted, label %run, label %skip
run:
  %status = call i32 %task(ptr %closure, i64 %number, ptr %scratch)
  ret i32 %status
skip:
  ret i32 %cancelled
}

define internal i64 @rt.threads(ptr %context) alwaysinline nounwind {
  %threads.at = getelementptr %Context, ptr %context, i64 0, i32 3
  %threads = load i64, ptr %threads.at
  ret i64 %threads
}

define internal ptr @rt.thread(ptr %context, i64 %number) alwaysinline nounwind {
  %all.at = getelementptr %Context, ptr %context, i64 0, i32 4
  %all = load ptr, ptr %all.at
  %thread = getelementptr %Thread, ptr %all, i64 %number
  ret ptr %thread
}

; Run the thread's own share from the front, then the others' from the back. The tasks are read only
; after a claim, and stay until the claim is reported, so a thread may come here at any time.
define internal void @rt.work(ptr %pool, ptr %self, i64 %threads) nounwind uwtable {
entry:
  %own.at = getelementptr %Thread, ptr %self, i64 0, i32 2
  %own = load i64, ptr %own.at
  %is_caller = icmp eq i64 %own, 0
  br label %look
look:
  %place = phi i64 [%own, %entry], [%next, %move], [%place, %run], [%place, %fail]
  %ran = phi i64 [0, %entry], [%ran, %move], [%ran.next, %run], [%ran.next, %fail]
  %share = getelementptr %Pool, ptr %pool, i64 0, i32 4, i64 %place
  %left = load atomic i64, ptr %share monotonic, align 8
  %some = icmp sgt i64 %left, 0
  br i1 %some, label %claim, label %move
claim:
  %ticket = atomicrmw sub ptr %share, i64 1 acquire
  %claimed = icmp sgt i64 %ticket, 0
  br i1 %claimed, label %choose, label %move
choose:
  %is_own = icmp eq i64 %place, %own
  br i1 %is_own, label %take, label %steal
take:
  %front.at = getelementptr %Share, ptr %share, i64 0, i32 1
  %front = load i64, ptr %front.at
  %front.next = add i64 %front, 1
  store i64 %front.next, ptr %front.at
  br label %reserve
steal:
  %end.at = getelementptr %Share, ptr %share, i64 0, i32 2
  %end = atomicrmw sub ptr %end.at, i64 1 monotonic
  %back = sub i64 %end, 1
  br label %reserve
reserve:
  %number = phi i64 [%front, %take], [%back, %steal]
  %ran.next = add i64 %ran, 1
  %bytes.at = getelementptr %Job, ptr %pool, i64 0, i32 6
  %bytes = load i64, ptr %bytes.at
  %room = call i1 @rt.reserve(ptr %self, i64 %bytes)
  br i1 %room, label %run, label %fail
run:
  %closure.at = getelementptr %Job, ptr %pool, i64 0, i32 1
  %context.at = getelementptr %Job, ptr %pool, i64 0, i32 5
  %task = load ptr, ptr %pool
  %closure = load ptr, ptr %closure.at
  %context = load ptr, ptr %context.at
  %scratch = load ptr, ptr %self
  %status = call i32 @rt.run(ptr %context, i1 %is_caller, ptr %task, ptr %closure, i64 %number, ptr %scratch)
  %fine = icmp eq i32 %status, 0
  br i1 %fine, label %look, label %fail
fail:
  %failure = phi i32 [1, %reserve], [%status, %run]
  %status.at = getelementptr %Job, ptr %pool, i64 0, i32 3
  store atomic i32 %failure, ptr %status.at monotonic, align 4
  br label %look
move:
  %following = add i64 %place, 1
  %wraps = icmp eq i64 %following, %threads
  %next = select i1 %wraps, i64 0, i64 %following
  %around = icmp eq i64 %next, %own
  br i1 %around, label %leave, label %look
leave:
  %idle = icmp eq i64 %ran, 0
  br i1 %idle, label %done, label %report
report:
  %pending.at = getelementptr %Job, ptr %pool, i64 0, i32 2
  %pending = atomicrmw sub ptr %pending.at, i64 %ran acq_rel
  %all = icmp eq i64 %pending, %ran
  br i1 %all, label %finish, label %done
finish:
  %finished = getelementptr %Pool, ptr %pool, i64 0, i32 2
  call void @rt.signal(ptr %finished, i32 1)
  br label %done
done:
  ret void
}

; A worker that the present jobs have no share for waits apart, so that they do not keep it awake.
define internal ptr @rt.worker(ptr %self) nounwind uwtable {
  %context.at = getelementptr %Thread, ptr %self, i64 0, i32 1
  %own.at = getelementptr %Thread, ptr %self, i64 0, i32 2
  %context = load ptr, ptr %context.at
  %own = load i64, ptr %own.at
  %pool = load ptr, ptr %context
  %stop.at = getelementptr %Context, ptr %context, i64 0, i32 1
  %threads.at = getelementptr %Job, ptr %pool, i64 0, i32 7
  %posted = getelementptr %Pool, ptr %pool, i64 0, i32 1
  %resized = getelementptr %Pool, ptr %pool, i64 0, i32 3
  br label %again
again:
  %jobs = load atomic i32, ptr %posted acquire, align 4
  %sizes = load atomic i32, ptr %resized acquire, align 4
  %stop = load atomic i32, ptr %stop.at monotonic, align 4
  %stay = icmp eq i32 %stop, 0
  br i1 %stay, label %decide, label %done
decide:
  %threads = load atomic i64, ptr %threads.at monotonic, align 8
  %wanted = icmp ult i64 %own, %threads
  br i1 %wanted, label %work, label %rest
work:
  call void @rt.work(ptr %pool, ptr %self, i64 %threads)
  call void @rt.await(ptr %posted, i32 %jobs, i1 true)
  br label %again
rest:
  call void @rt.await(ptr %resized, i32 %sizes, i1 true)
  br label %again
done:
  ret ptr null
}

define internal void @rt.wake_all(ptr %pool) nounwind uwtable {
  %posted = getelementptr %Pool, ptr %pool, i64 0, i32 1
  %resized = getelementptr %Pool, ptr %pool, i64 0, i32 3
  call void @rt.signal(ptr %posted, i32 1024)
  call void @rt.signal(ptr %resized, i32 1024)
  ret void
}

; Give each of the context's shares a worker, unless it has one: in a forked child none has. The
; share of a worker that cannot be started is stolen like any other.
define internal void @rt.start(ptr %context, ptr %pool, i64 %threads, i32 %current) nounwind uwtable {
entry:
  %most.at = getelementptr %Job, ptr %pool, i64 0, i32 9
  %so_far = load i64, ptr %most.at
  %most = call i64 @llvm.umax.i64(i64 %so_far, i64 %threads)
  store i64 %most, ptr %most.at
  %process.at = getelementptr %Job, ptr %pool, i64 0, i32 8
  %process = load i32, ptr %process.at
  %same = icmp eq i32 %process, %current
  br i1 %same, label %compare, label %forget
forget:
  %events = getelementptr %Pool, ptr %pool, i64 0, i32 1
  %lines = add i64 %most, 3
  %bytes = mul i64 %lines, 128
  call ptr @memset(ptr %events, i32 0, i64 %bytes)
  store i32 %current, ptr %process.at
  br label %compare
compare:
  %threads.at = getelementptr %Job, ptr %pool, i64 0, i32 7
  %before = load atomic i64, ptr %threads.at monotonic, align 8
  %unchanged = icmp eq i64 %before, %threads
  br i1 %unchanged, label %each, label %resize
resize:
  store atomic i64 %threads, ptr %threads.at monotonic, align 8
  call void @rt.wake_all(ptr %pool)
  br label %each
each:
  %number = phi i64 [1, %compare], [1, %resize], [%next, %continue]
  %staffed.at = getelementptr %Pool, ptr %pool, i64 0, i32 4, i64 %number, i32 3
  %staffed = load atomic i32, ptr %staffed.at acquire, align 4
  %vacant = icmp eq i32 %staffed, 0
  br i1 %vacant, label %create, label %continue
create:
  store atomic i32 1, ptr %staffed.at monotonic, align 4
  %thread = call ptr @rt.thread(ptr %context, i64 %number)
  %context.at = getelementptr %Thread, ptr %thread, i64 0, i32 1
  %own.at = getelementptr %Thread, ptr %thread, i64 0, i32 2
  %handle.at = getelementptr %Thread, ptr %thread, i64 0, i32 3
  %started.at = getelementptr %Thread, ptr %thread, i64 0, i32 4
  %employs.at = getelementptr %Context, ptr %context, i64 0, i32 2
  store ptr %context, ptr %context.at
  store i64 %number, ptr %own.at
  store i32 %current, ptr %started.at
  store i1 true, ptr %employs.at
  %error = call i32 @pthread_create(ptr %handle.at, ptr null, ptr @rt.worker, ptr %thread)
  %runs = icmp eq i32 %error, 0
  %handle = load i64, ptr %handle.at
  %kept = select i1 %runs, i64 %handle, i64 0
  store i64 %kept, ptr %handle.at
  br label %continue
continue:
  %next = add i64 %number, 1
  %more = icmp ult i64 %next, %threads
  br i1 %more, label %each, label %done
done:
  ret void
}

; While another call holds the pool, the caller runs its tasks alone and tries again after each. So
; no call waits for another, and one may be made from inside another's watching function.
define internal i32 @rt.parallel(ptr %context, ptr %task, ptr %closure, i64 %count, i64 %bytes, i1 %backwards) nounwind uwtable {
entry:
  %nothing = icmp slt i64 %count, 1
  br i1 %nothing, label %succeeded, label %reserve
reserve:
  %threads = call i64 @rt.threads(ptr %context)
  %single = icmp eq i64 %threads, 1
  %reversed = and i1 %single, %backwards
  %self = call ptr @rt.thread(ptr %context, i64 0)
  %room = call i1 @rt.reserve(ptr %self, i64 %bytes)
  br i1 %room, label %decide, label %out_of_memory
decide:
  %number = phi i64 [0, %reserve], [%next, %continue]
  %next = add i64 %number, 1
  %last = icmp eq i64 %next, %count
  %alone = or i1 %single, %last
  br i1 %alone, label %inline, label %try
try:
  %pool = load ptr, ptr %context
  %held.at = getelementptr %Job, ptr %pool, i64 0, i32 4
  %current = call i32 @getpid()
  %holder = atomicrmw xchg ptr %held.at, i32 %current acquire
  %free = icmp ne i32 %holder, %current  ; A holder from before a fork is gone.
  br i1 %free, label %share, label %inline
inline:
  %from_end = sub i64 %count, %next
  %which = select i1 %reversed, i64 %from_end, i64 %number
  %scratch = load ptr, ptr %self
  %status = call i32 @rt.run(ptr %context, i1 true, ptr %task, ptr %closure, i64 %which, ptr %scratch)
  %fine = icmp eq i32 %status, 0
  br i1 %fine, label %continue, label %failed
continue:
  br i1 %last, label %succeeded, label %decide
share:
  call void @rt.start(ptr %context, ptr %pool, i64 %threads, i32 %current)
  %shared = call i32 @rt.share(ptr %context, ptr %task, ptr %closure, i64 %number, i64 %count, i64 %bytes)
  store atomic i32 0, ptr %held.at release, align 4
  ret i32 %shared
failed:
  ret i32 %status
out_of_memory:
  ret i32 1
succeeded:
  ret i32 0
}

; Give thread t the t-th run of tasks, so that it meets the same data from one job to the next.
define internal i32 @rt.share(ptr %context, ptr %task, ptr %closure, i64 %low, i64 %high, i64 %bytes) nounwind uwtable {
entry:
  %pool = load ptr, ptr %context
  %threads = call i64 @rt.threads(ptr %context)
  %closure.at = getelementptr %Job, ptr %pool, i64 0, i32 1
  %pending.at = getelementptr %Job, ptr %pool, i64 0, i32 2
  %status.at = getelementptr %Job, ptr %pool, i64 0, i32 3
  %context.at = getelementptr %Job, ptr %pool, i64 0, i32 5
  %bytes.at = getelementptr %Job, ptr %pool, i64 0, i32 6
  %posted = getelementptr %Pool, ptr %pool, i64 0, i32 1
  %finished = getelementptr %Pool, ptr %pool, i64 0, i32 2
  %count = sub i64 %high, %low
  store ptr %task, ptr %pool
  store ptr %closure, ptr %closure.at
  store i64 %count, ptr %pending.at
  store i32 0, ptr %status.at
  store ptr %context, ptr %context.at
  store i64 %bytes, ptr %bytes.at
  %seen = load atomic i32, ptr %finished monotonic, align 4
  %even = udiv i64 %count, %threads
  %odd = urem i64 %count, %threads
  br label %deal
deal:
  %number = phi i64 [0, %entry], [%next, %deal]
  %front = phi i64 [%low, %entry], [%end, %deal]
  %larger = icmp ult i64 %number, %odd
  %extra = zext i1 %larger to i64
  %size = add i64 %even, %extra
  %end = add i64 %front, %size
  %share = getelementptr %Pool, ptr %pool, i64 0, i32 4, i64 %number
  %front.at = getelementptr %Share, ptr %share, i64 0, i32 1
  %end.at = getelementptr %Share, ptr %share, i64 0, i32 2
  store i64 %front, ptr %front.at
  store i64 %end, ptr %end.at
  store atomic i64 %size, ptr %share release, align 8
  %next = add i64 %number, 1
  %more = icmp ult i64 %next, %threads
  br i1 %more, label %deal, label %post
post:
  %busy = call i64 @llvm.umin.i64(i64 %count, i64 %threads)
  %busy.32 = trunc i64 %busy to i32
  %helpers = sub i32 %busy.32, 1
  call void @rt.signal(ptr %posted, i32 %helpers)
  %self = call ptr @rt.thread(ptr %context, i64 0)
  call void @rt.work(ptr %pool, ptr %self, i64 %threads)
  call void @rt.await(ptr %finished, i32 %seen, i1 false)
  %status = load i32, ptr %status.at
  ret i32 %status
}

; Contexts

define internal ptr @rt.buffers(ptr %context) alwaysinline nounwind {
  %buffers.at = getelementptr %Context, ptr %context, i64 0, i32 5
  %buffers = load ptr, ptr %buffers.at
  ret ptr %buffers
}

define internal ptr @rt.partials(ptr %context) alwaysinline nounwind {
  %partials = getelementptr %Context, ptr %context, i64 0, i32 19
  ret ptr %partials
}

define internal ptr @rt.counters(ptr %context) alwaysinline nounwind {
  %counters.at = getelementptr %Context, ptr %context, i64 0, i32 6
  %counters = load ptr, ptr %counters.at
  ret ptr %counters
}

define internal ptr @rt.state(ptr %context) alwaysinline nounwind {
  %counters = call ptr @rt.counters(ptr %context)
  %count = load i64, ptr @rt.counter_count
  %state = getelementptr i64, ptr %counters, i64 %count
  ret ptr %state
}

; The next call initializes the state, in the memory that it has now.
define internal void @rt.context_reset(ptr %context) nounwind uwtable {
  %state = call ptr @rt.state(ptr %context)
  store i64 0, ptr %state
  ret void
}

; One block holds the context, then from byte 256 room for a pool of its own, and its threads,
; buffers, counters and state. Other libraries' workers have no guard pages, so those need their own.
define internal ptr @rt.context_create(i32 %wanted) nounwind uwtable {
  %variant = call i32 @rt.best_variant()
  %unfit = icmp slt i32 %variant, 0
  br i1 %unfit, label %failed, label %choose
choose:
  %given = icmp sgt i32 %wanted, 0
  %wanted.64 = sext i32 %wanted to i64
  br i1 %given, label %allocate, label %count
count:
  %cores = call i64 @rt.cores()
  br label %allocate
allocate:
  %chosen = phi i64 [%wanted.64, %choose], [%cores, %count]
  %threads = call i64 @llvm.umin.i64(i64 %chosen, i64 1024)
  %buffer_count = load i64, ptr @rt.buffer_count
  %counter_count = load i64, ptr @rt.counter_count
  %pool.end = getelementptr %Pool, ptr inttoptr (i64 256 to ptr), i64 0, i32 4, i64 %threads
  %threads.end = getelementptr %Thread, ptr %pool.end, i64 %threads
  %buffers.end = getelementptr %Buffer, ptr %threads.end, i64 %buffer_count
  %counters.end = getelementptr i64, ptr %buffers.end, i64 %counter_count
  %state_count = load i64, ptr @rt.state_count
  %state.end = getelementptr i64, ptr %counters.end, i64 %state_count
  %bytes = ptrtoint ptr %state.end to i64
  %context = call ptr @rt.allocate(i64 %bytes)
  %refused = icmp eq ptr %context, null
  br i1 %refused, label %failed, label %fill
fill:
  call ptr @memset(ptr %context, i32 0, i64 %bytes)
  %own = getelementptr i8, ptr %context, i64 256
  %common = load atomic ptr, ptr @rt.common_pool monotonic, align 8
  %none = icmp eq ptr %common, null
  %guarded = load i1, ptr @rt.guard_pages
  %apart = or i1 %none, %guarded
  %pool = select i1 %apart, ptr %own, ptr %common
  store ptr %pool, ptr %context
  %all = getelementptr %Pool, ptr %own, i64 0, i32 4, i64 %threads
  %buffers = getelementptr %Thread, ptr %all, i64 %threads
  %counters = getelementptr %Buffer, ptr %buffers, i64 %buffer_count
  %threads.at = getelementptr %Context, ptr %context, i64 0, i32 3
  %all.at = getelementptr %Context, ptr %context, i64 0, i32 4
  %buffers.at = getelementptr %Context, ptr %context, i64 0, i32 5
  %counters.at = getelementptr %Context, ptr %context, i64 0, i32 6
  %variant.at = getelementptr %Context, ptr %context, i64 0, i32 7
  store i64 %threads, ptr %threads.at
  store ptr %all, ptr %all.at
  store ptr %buffers, ptr %buffers.at
  store ptr %counters, ptr %counters.at
  store i32 %variant, ptr %variant.at
  ret ptr %context
failed:
  ret ptr null
}

define internal void @rt.context_destroy(ptr %context) nounwind uwtable {
entry:
  %null = icmp eq ptr %context, null
  br i1 %null, label %done, label %stop
stop:
  %pool = load ptr, ptr %context
  %stop.at = getelementptr %Context, ptr %context, i64 0, i32 1
  %employs.at = getelementptr %Context, ptr %context, i64 0, i32 2
  store atomic i32 1, ptr %stop.at monotonic, align 4
  %employs = load i1, ptr %employs.at
  %current = call i32 @getpid()
  %threads = call i64 @rt.threads(ptr %context)
  %buffers = call ptr @rt.buffers(ptr %context)
  %counters = call ptr @rt.counters(ptr %context)
  %partials = call ptr @rt.partials(ptr %context)
  call void @rt.release(ptr %partials)
  br i1 %employs, label %wake, label %each_thread
wake:
  call void @rt.wake_all(ptr %pool)
  br label %each_thread
each_thread:
  %number = phi i64 [0, %stop], [0, %wake], [%next, %joined]
  %thread = call ptr @rt.thread(ptr %context, i64 %number)
  %started.at = getelementptr %Thread, ptr %thread, i64 0, i32 4
  %started = load i32, ptr %started.at
  %here = icmp eq i32 %started, %current
  br i1 %here, label %look, label %joined
look:
  %handle.at = getelementptr %Thread, ptr %thread, i64 0, i32 3
  %handle = load i64, ptr %handle.at
  %runs = icmp ne i64 %handle, 0
  br i1 %runs, label %join, label %vacate
join:
  call i32 @pthread_join(i64 %handle, ptr null)
  br label %vacate
vacate:
  %staffed.at = getelementptr %Pool, ptr %pool, i64 0, i32 4, i64 %number, i32 3
  store atomic i32 0, ptr %staffed.at release, align 4
  br label %joined
joined:
  call void @rt.release(ptr %thread)
  %next = add i64 %number, 1
  %more = icmp ult i64 %next, %threads
  br i1 %more, label %each_thread, label %each_buffer
each_buffer:
  %buffer = phi ptr [%buffers, %joined], [%following, %release]
  %past = icmp eq ptr %buffer, %counters
  br i1 %past, label %done, label %release
release:
  call void @rt.release(ptr %buffer)
  %following = getelementptr %Buffer, ptr %buffer, i64 1
  br label %each_buffer
done:
  call void @free(ptr %context)
  ret void
}

; Call the context's variant of a function, in the default floating-point environment, which the
; workers inherit. The caller's is put back. A context that is in a call already gives status 3: in
; a forked child, that call never ends, and has left its job and its buffers half changed.
define internal i32 @rt.enter(ptr %context, ptr %arguments, ptr %results, ptr %variants) nounwind uwtable {
  %call.at = getelementptr %Context, ptr %context, i64 0, i32 8
  %status.at = getelementptr %Context, ptr %context, i64 0, i32 10
  call void @rt.note_sizes(ptr %context, ptr null, i64 0, i64 0)
  %exchange = cmpxchg ptr %call.at, i32 0, i32 1 acquire monotonic
  %idle = extractvalue { i32, i1 } %exchange, 1
  br i1 %idle, label %call, label %busy
busy:
  store i32 3, ptr %status.at
  ret i32 3
call:
  %asked.at = getelementptr %Context, ptr %context, i64 0, i32 16
  store [3 x i64] zeroinitializer, ptr %asked.at
  %variant.at = getelementptr %Context, ptr %context, i64 0, i32 7
  %variant = load i32, ptr %variant.at
  %function.at = getelementptr ptr, ptr %variants, i32 %variant
  %function = load ptr, ptr %function.at
  %default = load i64, ptr @rt.default_floats
  %saved = call i64 @rt.exchange_floats(i64 %default)
  %status = call i32 %function(ptr %context, ptr %arguments, ptr %results)
  call i64 @rt.exchange_floats(i64 %saved)
  store i32 %status, ptr %status.at
  store atomic i32 0, ptr %call.at release, align 4
  ret i32 %status
}

; Messages. @rt.messages holds a string for each status, one after the other.

define internal ptr @rt.message(ptr %context) nounwind uwtable {
entry:
  %null = icmp eq ptr %context, null
  br i1 %null, label %creation, label %call
creation:
  %variant = call i32 @rt.best_variant()
  %unfit = icmp slt i32 %variant, 0
  br i1 %unfit, label %cpu, label %skip
cpu:
  call void @rt.list_missing_features()
  ret ptr @rt.unfit
call:
  %status.at = getelementptr %Context, ptr %context, i64 0, i32 10
  %status = load i32, ptr %status.at
  br label %skip
skip:
  %left = phi i32 [1, %creation], [%status, %call], [%fewer, %next]
  %message = phi ptr [@rt.messages, %creation], [@rt.messages, %call], [%following, %next]
  %found = icmp eq i32 %left, 0
  br i1 %found, label %done, label %next
next:
  %length = call i64 @strlen(ptr %message)
  %following = getelementptr [1 x i8], ptr %message, i64 %length, i64 1
  %fewer = sub i32 %left, 1
  br label %skip
done:
  ret ptr %message
}

@rt.not_equal = internal constant [21 x i8] c"%s: %lld is not %lld\00"
@rt.not_at_most = internal constant [27 x i8] c"%s: %lld is more than %lld\00"
@rt.kept = internal global ptr null  ; a list of { next, text }

define internal void @rt.note_sizes(ptr %context, ptr %format, i64 %a, i64 %b) alwaysinline nounwind {
  %format.at = getelementptr %Context, ptr %context, i64 0, i32 11
  %a.at = getelementptr %Context, ptr %context, i64 0, i32 12
  %b.at = getelementptr %Context, ptr %context, i64 0, i32 13
  store ptr %format, ptr %format.at
  store i64 %a, ptr %a.at
  store i64 %b, ptr %b.at
  ret void
}

; A text lasts as long as the library, so each one with sizes in it is made once and then kept.
define internal ptr @rt.context_error(ptr %context) nounwind uwtable {
entry:
  %text.at = alloca ptr
  %message = call ptr @rt.message(ptr %context)
  %null = icmp eq ptr %context, null
  br i1 %null, label %plain, label %look
look:
  %noted.at = getelementptr %Context, ptr %context, i64 0, i32 11
  %noted = load { ptr, i64, i64 }, ptr %noted.at
  %format = extractvalue { ptr, i64, i64 } %noted, 0
  %none = icmp eq ptr %format, null
  br i1 %none, label %plain, label %print
print:
  %a = extractvalue { ptr, i64, i64 } %noted, 1
  %b = extractvalue { ptr, i64, i64 } %noted, 2
  %length = call i32 (ptr, ptr, ...) @asprintf(ptr %text.at, ptr %format, ptr %message, i64 %a, i64 %b)
  %text = load ptr, ptr %text.at
  %failed = icmp slt i32 %length, 0
  br i1 %failed, label %plain, label %search
search:
  %link = phi ptr [@rt.kept, %print], [%node, %compare]
  %node = load atomic ptr, ptr %link acquire, align 8
  %end = icmp eq ptr %node, null
  br i1 %end, label %make, label %compare
compare:
  %old.at = getelementptr ptr, ptr %node, i64 1
  %old = load ptr, ptr %old.at
  %order = call i32 @strcmp(ptr %old, ptr %text)
  %same = icmp eq i32 %order, 0
  br i1 %same, label %found, label %search
found:
  call void @free(ptr %text)
  ret ptr %old
make:
  %new = call ptr @rt.allocate(i64 16)
  %refused = icmp eq ptr %new, null
  br i1 %refused, label %made, label %keep
keep:
  %new.text = getelementptr ptr, ptr %new, i64 1
  store ptr null, ptr %new
  store ptr %text, ptr %new.text
  store atomic ptr %new, ptr %link release, align 8
  br label %made
made:
  ret ptr %text
plain:
  ret ptr %message
}

; Fill the room at the end of @rt.unfit. Threads that do so at once write the same bytes.
define internal void @rt.list_missing_features() nounwind uwtable {
entry:
  %cpu = call i256 @rt.cpu()
  %start = load ptr, ptr @rt.unfit.room
  br label %each
each:
  %feature = phi ptr [@rt.least_features, %entry], [%following, %next]
  %end = phi ptr [%start, %entry], [%reached, %next]
  %name = getelementptr %Feature, ptr %feature, i64 0, i32 1
  %length = call i64 @strlen(ptr %name)
  %past = icmp eq i64 %length, 0
  br i1 %past, label %done, label %test
test:
  %needs = load i256, ptr %feature
  %has = and i256 %needs, %cpu
  %present = icmp eq i256 %has, %needs
  br i1 %present, label %next, label %append
append:
  call void @llvm.memcpy.p0.p0.i64(ptr %end, ptr %name, i64 %length, i1 false)
  %longer = getelementptr i8, ptr %end, i64 %length
  br label %next
next:
  %reached = phi ptr [%end, %test], [%longer, %append]
  %following = getelementptr %Feature, ptr %feature, i64 1
  br label %each
done:
  ret void
}
