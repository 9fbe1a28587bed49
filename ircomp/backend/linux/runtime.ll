; The part of every library that is not generated: contexts, memory and the thread pool.
; It is baseline code. generated.py says what generated code may call, cores.ll counts the cores,
; and runtime_ARCH.ll has what differs between architectures.

%Buffer = type { ptr, i64 }  ; data, capacity
%Event = type { i32, i32, [120 x i8] }  ; occurrences, sleepers; cache lines of its own
%Job = type {
  ptr, ptr,  ; 0, 1: task, closure
  i64,       ; 2: tasks not known to be finished
  i32,       ; 3: the status of a task that failed
  i32,       ; 4: set to make the workers leave
  [96 x i8]
}
%Thread = type {
  i64,       ; 0: tasks of its share that nobody has claimed; may fall below zero
  i64, i64,  ; 1, 2: the share's first task, which the thread takes, and its end, where others steal
  %Buffer,   ; 3: scratch
  ptr,       ; 4: context
  i64,       ; 5: pthread_t, or zero
  [72 x i8]
}
%Context = type {
  %Job,
  %Event, %Event,  ; 1, 2: a job was posted, a job is finished
  i64, ptr,        ; 3, 4: the number of threads, and a %Thread each; the first is the caller
  ptr, ptr,        ; 5, 6: buffers, counters
  i32,             ; 7: variant
  i32,             ; 8: the process in which the workers were started, or zero
  i32,             ; 9: 0 between calls, 1 in a call, 2 in one that is cancelled
  [84 x i8],       ; Workers read the fields above, and only the caller uses those below.
  i32,             ; 11: the last call's status
  ptr, i64, i64,   ; 12, 13, 14: the format of the two sizes that it failed on, or null; the sizes
  ptr, ptr,        ; 15, 16: the function that watches calls, or null; its argument
  i64,             ; 17: when it was last asked, or the call began; zero until the first poll
  i64, i64         ; 18, 19: the time at the last look, and the polls to skip before the next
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
  %call.at = getelementptr %Context, ptr %context, i64 0, i32 9
  cmpxchg ptr %call.at, i32 1, i32 2 monotonic monotonic
  ret void
}

define internal void @rt.context_watch(ptr %context, ptr %watch, ptr %data) nounwind uwtable {
  %watch.at = getelementptr %Context, ptr %context, i64 0, i32 15
  %data.at = getelementptr %Context, ptr %context, i64 0, i32 16
  store ptr %watch, ptr %watch.at
  store ptr %data, ptr %data.at
  ret void
}

; Ask the watching function, if 200 ms have passed since the call began or since it was last asked.
; Even a coarse clock takes as long as a small task, so while that stands still, polls skip this.
define internal void @rt.ask(ptr %context) nounwind uwtable {
  %watch.at = getelementptr %Context, ptr %context, i64 0, i32 15
  %asked.at = getelementptr %Context, ptr %context, i64 0, i32 17
  %looked.at = getelementptr %Context, ptr %context, i64 0, i32 18
  %skips.at = getelementptr %Context, ptr %context, i64 0, i32 19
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
  %data.at = getelementptr %Context, ptr %context, i64 0, i32 16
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
  %skips.at = getelementptr %Context, ptr %context, i64 0, i32 19
  %skips = load i64, ptr %skips.at
  %fewer = sub i64 %skips, 1
  store i64 %fewer, ptr %skips.at
  %asks = icmp slt i64 %fewer, 0
  br i1 %asks, label %ask, label %look
ask:
  call void @rt.ask(ptr %context)
  br label %look
look:
  %call.at = getelementptr %Context, ptr %context, i64 0, i32 9
  %call = load atomic i32, ptr %call.at monotonic, align 4
  %status = and i32 %call, 2
  ret i32 %status
}

; The thread pool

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

; Run the thread's own share from the front, then the others' from the back. The job is read only
; after a claim, and stays until the claim is reported, so a thread may come here at any time.
define internal void @rt.work(ptr %context, ptr %self) nounwind uwtable {
entry:
  %threads = call i64 @rt.threads(ptr %context)
  %first = call ptr @rt.thread(ptr %context, i64 0)
  %last = call ptr @rt.thread(ptr %context, i64 %threads)
  br label %look
look:
  %share = phi ptr [%self, %entry], [%next, %move], [%share, %run], [%share, %fail]
  %ran = phi i64 [0, %entry], [%ran, %move], [%ran.next, %run], [%ran.next, %fail]
  %left = load atomic i64, ptr %share monotonic, align 8
  %some = icmp sgt i64 %left, 0
  br i1 %some, label %claim, label %move
claim:
  %ticket = atomicrmw sub ptr %share, i64 1 acquire
  %claimed = icmp sgt i64 %ticket, 0
  br i1 %claimed, label %choose, label %move
choose:
  %own = icmp eq ptr %share, %self
  br i1 %own, label %take, label %steal
take:
  %front.at = getelementptr %Thread, ptr %share, i64 0, i32 1
  %front = load i64, ptr %front.at
  %front.next = add i64 %front, 1
  store i64 %front.next, ptr %front.at
  br label %run
steal:
  %end.at = getelementptr %Thread, ptr %share, i64 0, i32 2
  %end = atomicrmw sub ptr %end.at, i64 1 monotonic
  %back = sub i64 %end, 1
  br label %run
run:
  %number = phi i64 [%front, %take], [%back, %steal]
  %closure.at = getelementptr %Job, ptr %context, i64 0, i32 1
  %scratch.at = getelementptr %Thread, ptr %self, i64 0, i32 3
  %task = load ptr, ptr %context
  %closure = load ptr, ptr %closure.at
  %scratch = load ptr, ptr %scratch.at
  %is_caller = icmp eq ptr %self, %first
  %status = call i32 @rt.run(ptr %context, i1 %is_caller, ptr %task, ptr %closure, i64 %number, ptr %scratch)
  %ran.next = add i64 %ran, 1
  %fine = icmp eq i32 %status, 0
  br i1 %fine, label %look, label %fail
fail:
  %status.at = getelementptr %Job, ptr %context, i64 0, i32 3
  store atomic i32 %status, ptr %status.at monotonic, align 4
  br label %look
move:
  %following = getelementptr %Thread, ptr %share, i64 1
  %wraps = icmp eq ptr %following, %last
  %next = select i1 %wraps, ptr %first, ptr %following
  %around = icmp eq ptr %next, %self
  br i1 %around, label %leave, label %look
leave:
  %idle = icmp eq i64 %ran, 0
  br i1 %idle, label %done, label %report
report:
  %pending.at = getelementptr %Job, ptr %context, i64 0, i32 2
  %pending = atomicrmw sub ptr %pending.at, i64 %ran acq_rel
  %all = icmp eq i64 %pending, %ran
  br i1 %all, label %finish, label %done
finish:
  %finished = getelementptr %Context, ptr %context, i64 0, i32 2
  call void @rt.signal(ptr %finished, i32 1)
  br label %done
done:
  ret void
}

define internal ptr @rt.worker(ptr %self) nounwind uwtable {
  %context.at = getelementptr %Thread, ptr %self, i64 0, i32 4
  %context = load ptr, ptr %context.at
  %posted = getelementptr %Context, ptr %context, i64 0, i32 1
  %stop.at = getelementptr %Job, ptr %context, i64 0, i32 4
  br label %again
again:
  %seen = load atomic i32, ptr %posted acquire, align 4
  %stop = load atomic i32, ptr %stop.at monotonic, align 4
  %stay = icmp eq i32 %stop, 0
  br i1 %stay, label %work, label %done
work:
  call void @rt.work(ptr %context, ptr %self)
  call void @rt.await(ptr %posted, i32 %seen, i1 true)
  br label %again
done:
  ret ptr null
}

; Start the workers, unless this process has them: a forked child has not. The share of a worker
; that cannot be started is stolen like any other.
define internal void @rt.start(ptr %context) nounwind uwtable {
entry:
  %process.at = getelementptr %Context, ptr %context, i64 0, i32 8
  %process = load i32, ptr %process.at
  %current = call i32 @getpid()
  %started = icmp eq i32 %process, %current
  br i1 %started, label %done, label %reset
reset:
  store i32 %current, ptr %process.at
  %sleepers.at = getelementptr %Context, ptr %context, i64 0, i32 1, i32 1
  store i32 0, ptr %sleepers.at
  %threads = call i64 @rt.threads(ptr %context)
  br label %each
each:
  %number = phi i64 [1, %reset], [%next, %each]
  %thread = call ptr @rt.thread(ptr %context, i64 %number)
  %context.at = getelementptr %Thread, ptr %thread, i64 0, i32 4
  %handle.at = getelementptr %Thread, ptr %thread, i64 0, i32 5
  store ptr %context, ptr %context.at
  %error = call i32 @pthread_create(ptr %handle.at, ptr null, ptr @rt.worker, ptr %thread)
  %runs = icmp eq i32 %error, 0
  %handle = load i64, ptr %handle.at
  %kept = select i1 %runs, i64 %handle, i64 0
  store i64 %kept, ptr %handle.at
  %next = add i64 %number, 1
  %more = icmp ult i64 %next, %threads
  br i1 %more, label %each, label %done
done:
  ret void
}

define internal i32 @rt.parallel(ptr %context, ptr %task, ptr %closure, i64 %count, i64 %bytes, i1 %backwards) nounwind uwtable {
entry:
  %nothing = icmp slt i64 %count, 1
  br i1 %nothing, label %succeeded, label %prepare
prepare:
  %threads = call i64 @rt.threads(ptr %context)
  %single = icmp eq i64 %count, 1
  %used = select i1 %single, i64 1, i64 %threads
  br label %reserve
reserve:
  %unready = phi i64 [%used, %prepare], [%index, %reserved]
  %index = sub i64 %unready, 1
  %thread = call ptr @rt.thread(ptr %context, i64 %index)
  %scratch.at = getelementptr %Thread, ptr %thread, i64 0, i32 3
  %room = call i1 @rt.reserve(ptr %scratch.at, i64 %bytes)
  br i1 %room, label %reserved, label %out_of_memory
reserved:
  %ready = icmp eq i64 %index, 0
  br i1 %ready, label %decide, label %reserve
decide:
  %scratch = load ptr, ptr %scratch.at
  %alone = icmp eq i64 %used, 1
  br i1 %alone, label %inline, label %share
inline:
  %number = phi i64 [0, %decide], [%next, %continue]
  %next = add i64 %number, 1
  %from_end = sub i64 %count, %next
  %which = select i1 %backwards, i64 %from_end, i64 %number
  %status = call i32 @rt.run(ptr %context, i1 true, ptr %task, ptr %closure, i64 %which, ptr %scratch)
  %fine = icmp eq i32 %status, 0
  br i1 %fine, label %continue, label %failed
continue:
  %more = icmp slt i64 %next, %count
  br i1 %more, label %inline, label %succeeded
share:
  %shared = tail call i32 @rt.share(ptr %context, ptr %task, ptr %closure, i64 %count)
  ret i32 %shared
failed:
  ret i32 %status
out_of_memory:
  ret i32 1
succeeded:
  ret i32 0
}

; Give thread t the t-th run of tasks, so that it meets the same data from one job to the next.
define internal i32 @rt.share(ptr %context, ptr %task, ptr %closure, i64 %count) nounwind uwtable {
entry:
  call void @rt.start(ptr %context)
  %closure.at = getelementptr %Job, ptr %context, i64 0, i32 1
  %pending.at = getelementptr %Job, ptr %context, i64 0, i32 2
  %status.at = getelementptr %Job, ptr %context, i64 0, i32 3
  %posted = getelementptr %Context, ptr %context, i64 0, i32 1
  %finished = getelementptr %Context, ptr %context, i64 0, i32 2
  store ptr %task, ptr %context
  store ptr %closure, ptr %closure.at
  store i64 %count, ptr %pending.at
  store i32 0, ptr %status.at
  %seen = load atomic i32, ptr %finished monotonic, align 4
  %threads = call i64 @rt.threads(ptr %context)
  %even = udiv i64 %count, %threads
  %odd = urem i64 %count, %threads
  br label %deal
deal:
  %number = phi i64 [0, %entry], [%next, %deal]
  %front = phi i64 [0, %entry], [%end, %deal]
  %larger = icmp ult i64 %number, %odd
  %extra = zext i1 %larger to i64
  %size = add i64 %even, %extra
  %end = add i64 %front, %size
  %thread = call ptr @rt.thread(ptr %context, i64 %number)
  %front.at = getelementptr %Thread, ptr %thread, i64 0, i32 1
  %end.at = getelementptr %Thread, ptr %thread, i64 0, i32 2
  store i64 %front, ptr %front.at
  store i64 %end, ptr %end.at
  store atomic i64 %size, ptr %thread release, align 8
  %next = add i64 %number, 1
  %more = icmp ult i64 %next, %threads
  br i1 %more, label %deal, label %post
post:
  %busy = call i64 @llvm.umin.i64(i64 %count, i64 %threads)
  %busy.32 = trunc i64 %busy to i32
  %helpers = sub i32 %busy.32, 1
  call void @rt.signal(ptr %posted, i32 %helpers)
  %self = call ptr @rt.thread(ptr %context, i64 0)
  call void @rt.work(ptr %context, ptr %self)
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

; One block holds the context, then from byte 640 its threads, buffers, counters and state.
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
  %threads.end = getelementptr %Thread, ptr inttoptr (i64 640 to ptr), i64 %threads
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
  %all = getelementptr i8, ptr %context, i64 640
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
  %stop.at = getelementptr %Job, ptr %context, i64 0, i32 4
  %posted = getelementptr %Context, ptr %context, i64 0, i32 1
  store atomic i32 1, ptr %stop.at monotonic, align 4
  call void @rt.signal(ptr %posted, i32 1024)
  %process.at = getelementptr %Context, ptr %context, i64 0, i32 8
  %process = load i32, ptr %process.at
  %current = call i32 @getpid()
  %started = icmp eq i32 %process, %current
  %threads = call i64 @rt.threads(ptr %context)
  %buffers = call ptr @rt.buffers(ptr %context)
  %counters = call ptr @rt.counters(ptr %context)
  br label %each_thread
each_thread:
  %number = phi i64 [0, %stop], [%next, %joined]
  %thread = call ptr @rt.thread(ptr %context, i64 %number)
  %handle.at = getelementptr %Thread, ptr %thread, i64 0, i32 5
  %handle = load i64, ptr %handle.at
  %created = icmp ne i64 %handle, 0
  %runs = and i1 %created, %started
  br i1 %runs, label %join, label %joined
join:
  call i32 @pthread_join(i64 %handle, ptr null)
  br label %joined
joined:
  %scratch = getelementptr %Thread, ptr %thread, i64 0, i32 3
  call void @rt.release(ptr %scratch)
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
  %call.at = getelementptr %Context, ptr %context, i64 0, i32 9
  %status.at = getelementptr %Context, ptr %context, i64 0, i32 11
  call void @rt.note_sizes(ptr %context, ptr null, i64 0, i64 0)
  %exchange = cmpxchg ptr %call.at, i32 0, i32 1 acquire monotonic
  %idle = extractvalue { i32, i1 } %exchange, 1
  br i1 %idle, label %call, label %busy
busy:
  store i32 3, ptr %status.at
  ret i32 3
call:
  %asked.at = getelementptr %Context, ptr %context, i64 0, i32 17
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
  %status.at = getelementptr %Context, ptr %context, i64 0, i32 11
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
  %format.at = getelementptr %Context, ptr %context, i64 0, i32 12
  %a.at = getelementptr %Context, ptr %context, i64 0, i32 13
  %b.at = getelementptr %Context, ptr %context, i64 0, i32 14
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
  %noted.at = getelementptr %Context, ptr %context, i64 0, i32 12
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
