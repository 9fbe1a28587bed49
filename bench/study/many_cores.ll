; What many_cores.py has generated code call in place of the runtime's clock and of its launches.
; It fills in the addresses of the mode, of the cursor and of the log's last word.

define internal i64 @replay.clock() #0 {
  %mode = load i64, ptr $mode
  %simulated = icmp eq i64 %mode, 3
  %cursor = load ptr, ptr $cursor
  %logged = load i64, ptr %cursor
  %time = select i1 %simulated, i64 %logged, i64 0
  ret i64 %time
}

define internal void @replay.log(i64 %word) #0 {
  %cursor = load ptr, ptr $cursor
  store i64 %word, ptr %cursor
  %next = getelementptr i64, ptr %cursor, i64 1
  %kept = call ptr @replay.inside(ptr %next)
  store ptr %kept, ptr $cursor
  ret void
}

define internal ptr @replay.inside(ptr %cursor) #0 {
  %inside = icmp ult ptr %cursor, $last
  %kept = select i1 %inside, ptr %cursor, ptr $last
  ret ptr %kept
}

define internal void @replay.stamp() #0 {
  %now = call i64 @rt.clock()
  call void @replay.log(i64 %now)
  ret void
}

define internal i32 @replay.spin(ptr %closure, i64 %number, ptr %scratch) #0 {
  %start = call i64 @rt.clock()
  br label %again
again:
  %now = call i64 @rt.clock()
  %spent = sub i64 %now, %start
  %more = icmp slt i64 %spent, $busy
  br i1 %more, label %again, label %done
done:
  ret i32 0
}

define internal i32 @replay.each(ptr %job, i64 %number, ptr %scratch) #0 {
entry:
  %fields = load {ptr, ptr, i64}, ptr %job
  %task = extractvalue {ptr, ptr, i64} %fields, 0
  %closure = extractvalue {ptr, ptr, i64} %fields, 1
  %count = extractvalue {ptr, ptr, i64} %fields, 2
  call void @replay.log(i64 %count)
  br label %look
look:
  %n = phi i64 [0, %entry], [%next, %run]
  %status = phi i32 [0, %entry], [%worst, %run]
  call void @replay.stamp()
  %more = icmp slt i64 %n, %count
  br i1 %more, label %run, label %done
run:
  %new = call i32 %task(ptr %closure, i64 %n, ptr %scratch)
  %worst = call i32 @llvm.umax.i32(i32 %status, i32 %new)
  %next = add i64 %n, 1
  br label %look
done:
  ret i32 %status
}

define internal i32 @replay.parallel(ptr %context, ptr %task, ptr %closure, i64 %count, i64 %bytes, i1 %backwards) #0 {
  %job = alloca {ptr, ptr, i64}
  %mode = load i64, ptr $mode
  switch i64 %mode, label %real [i64 1, label %record  i64 2, label %barrier  i64 3, label %advance]
record:
  %closure.at = getelementptr ptr, ptr %job, i64 1
  %count.at = getelementptr ptr, ptr %job, i64 2
  %tasks = call i64 @llvm.smax.i64(i64 %count, i64 0)
  store ptr %task, ptr %job
  store ptr %closure, ptr %closure.at
  store i64 %tasks, ptr %count.at
  %recorded = call i32 @rt.parallel(ptr %context, ptr @replay.each, ptr %job, i64 1, i64 %bytes, i1 0)
  ret i32 %recorded
barrier:
  %threads = call i64 @rt.threads(ptr %context)
  call i32 @rt.parallel(ptr %context, ptr @replay.spin, ptr null, i64 %threads, i64 0, i1 0)
  call void @replay.stamp()
  call i32 @rt.parallel(ptr %context, ptr @replay.spin, ptr null, i64 %threads, i64 0, i1 0)
  call void @replay.stamp()
  br label %real
advance:
  %cursor = load ptr, ptr $cursor
  %next = getelementptr i64, ptr %cursor, i64 1
  store ptr %next, ptr $cursor
  br label %real
real:
  %status = call i32 @rt.parallel(ptr %context, ptr %task, ptr %closure, i64 %count, i64 %bytes, i1 %backwards)
  ret i32 %status
}
