; How many cores the process may use: the physical ones of its affinity mask, or fewer under a
; cgroup's quota.

declare i32 @fclose(ptr)
declare ptr @fgets(ptr, i32, ptr)
declare ptr @fopen(ptr, ptr)
declare i32 @fscanf(ptr, ptr, ...)
declare i32 @snprintf(ptr, i64, ptr, ...)
declare i32 @sscanf(ptr, ptr, ...)
declare ptr @strrchr(ptr, i32)
declare ptr @strstr(ptr, ptr)

@rt.reading = private constant [3 x i8] c"re\00"
@rt.two_numbers = private constant [8 x i8] c"%ld %ld\00"
@rt.v2_limit = private constant [25 x i8] c"/sys/fs/cgroup%s/cpu.max\00"
@rt.v1_time = private constant [38 x i8] c"/sys/fs/cgroup/cpu%s/cpu.cfs_quota_us\00"
@rt.v1_period = private constant [39 x i8] c"/sys/fs/cgroup/cpu%s/cpu.cfs_period_us\00"

; Read up to two numbers from a file of a group or a CPU. What is not there leaves its place as it is.
define internal void @rt.read_numbers(ptr %format, ptr %group, ptr %first, ptr %second) nounwind uwtable {
  %name = alloca [4096 x i8]
  call i32 (ptr, i64, ptr, ...) @snprintf(ptr %name, i64 4096, ptr %format, ptr %group)
  %file = call ptr @fopen(ptr %name, ptr @rt.reading)
  %absent = icmp eq ptr %file, null
  br i1 %absent, label %done, label %read
read:
  call i32 (ptr, ptr, ...) @fscanf(ptr %file, ptr @rt.two_numbers, ptr %first, ptr %second)
  call i32 @fclose(ptr %file)
  br label %done
done:
  ret void
}

; How many cores' worth of time a group and those above it allow, rounded up. Without a limit, very
; many. A container may see its own group as the root, and none of the names on the way there.
define internal i64 @rt.group_quota(ptr %group) nounwind uwtable {
entry:
  %time.at = alloca i64
  %period.at = alloca i64
  br label %each
each:
  %least = phi i64 [-1, %entry], [%less, %up]
  store i64 0, ptr %time.at
  store i64 0, ptr %period.at
  call void @rt.read_numbers(ptr @rt.v2_limit, ptr %group, ptr %time.at, ptr %period.at)
  call void @rt.read_numbers(ptr @rt.v1_time, ptr %group, ptr %time.at, ptr %time.at)
  call void @rt.read_numbers(ptr @rt.v1_period, ptr %group, ptr %period.at, ptr %period.at)
  %time = load i64, ptr %time.at
  %period = load i64, ptr %period.at
  %divisor = call i64 @llvm.smax.i64(i64 %period, i64 1)
  %short = sub i64 %time, 1
  %whole = udiv i64 %short, %divisor
  %cores = add i64 %whole, 1
  %limited = icmp sgt i64 %time, 0
  %quota = select i1 %limited, i64 %cores, i64 -1
  %less = call i64 @llvm.umin.i64(i64 %least, i64 %quota)
  %slash = call ptr @strrchr(ptr %group, i32 47)
  %root = icmp eq ptr %slash, null
  br i1 %root, label %done, label %up
up:
  store i8 0, ptr %slash
  br label %each
done:
  ret i64 %less
}

@rt.own_groups = private constant [18 x i8] c"/proc/self/cgroup\00"
@rt.v2_line = private constant [9 x i8] c"0::%[^\0A]\00"
@rt.v1_line = private constant [16 x i8] c"%*d:%[^:]:%[^\0A]\00"
@rt.between_commas = private constant [5 x i8] c",%s,\00"
@rt.cpu_controller = private constant [6 x i8] c",cpu,\00"

; The group of version 1 that has the controller `cpu` comes before the one group of version 2.
define internal i64 @rt.quota() nounwind uwtable {
entry:
  %line = alloca [4096 x i8]
  %controllers = alloca [4096 x i8]
  %path = alloca [4096 x i8]
  %unified = alloca [4096 x i8]
  store i8 0, ptr %unified
  %file = call ptr @fopen(ptr @rt.own_groups, ptr @rt.reading)
  %absent = icmp eq ptr %file, null
  br i1 %absent, label %done, label %each
each:
  %read = call ptr @fgets(ptr %line, i32 4096, ptr %file)
  %past = icmp eq ptr %read, null
  br i1 %past, label %close, label %parse
parse:
  call i32 (ptr, ptr, ...) @sscanf(ptr %line, ptr @rt.v2_line, ptr %unified)
  %fields = call i32 (ptr, ptr, ...) @sscanf(ptr %line, ptr @rt.v1_line, ptr %controllers, ptr %path)
  %both = icmp eq i32 %fields, 2
  br i1 %both, label %search, label %each
search:
  call i32 (ptr, i64, ptr, ...) @snprintf(ptr %line, i64 4096, ptr @rt.between_commas, ptr %controllers)
  %found = call ptr @strstr(ptr %line, ptr @rt.cpu_controller)
  %other = icmp eq ptr %found, null
  br i1 %other, label %each, label %close
close:
  %own = phi ptr [%unified, %each], [%path, %search]
  call i32 @fclose(ptr %file)
  br label %done
done:
  %group = phi ptr [%unified, %entry], [%own, %close]
  %quota = call i64 @rt.group_quota(ptr %group)
  ret i64 %quota
}

@rt.siblings = private constant [61 x i8] c"/sys/devices/system/cpu/cpu%ld/topology/thread_siblings_list\00"

; CPUs are of one core if their lists of siblings start alike. One without a list is a core.
define internal i64 @rt.cores() nounwind uwtable {
entry:
  %mask = alloca [128 x i64]
  %counted = alloca [8192 x i8]
  %first.at = alloca i64
  %second.at = alloca i64
  call ptr @memset(ptr %mask, i32 0, i64 1024)
  call ptr @memset(ptr %counted, i32 0, i64 8192)
  %getaffinity = load i64, ptr @rt.SYS_sched_getaffinity
  %bytes = call i64 (i64, ...) @syscall(i64 %getaffinity, i64 0, i64 1024, ptr %mask)
  %cpus = mul i64 %bytes, 8
  br label %each
each:
  %cpu = phi i64 [0, %entry], [%next, %continue]
  %cores = phi i64 [0, %entry], [%sum, %continue]
  %index = lshr i64 %cpu, 6
  %position = and i64 %cpu, 63
  %word.at = getelementptr i64, ptr %mask, i64 %index
  %word = load i64, ptr %word.at
  %shifted = lshr i64 %word, %position
  %usable = trunc i64 %shifted to i1
  br i1 %usable, label %count, label %continue
count:
  store i64 %cpu, ptr %first.at
  %name = inttoptr i64 %cpu to ptr
  call void @rt.read_numbers(ptr @rt.siblings, ptr %name, ptr %first.at, ptr %second.at)
  %first = load i64, ptr %first.at
  %core = and i64 %first, 8191
  %counted.at = getelementptr i8, ptr %counted, i64 %core
  %before = load i8, ptr %counted.at
  store i8 1, ptr %counted.at
  %is_new = icmp eq i8 %before, 0
  %added = zext i1 %is_new to i64
  %raised = add i64 %cores, %added
  br label %continue
continue:
  %sum = phi i64 [%cores, %each], [%raised, %count]
  %next = add i64 %cpu, 1
  %more = icmp slt i64 %next, %cpus
  br i1 %more, label %each, label %done
done:
  %quota = call i64 @rt.quota()
  %allowed = call i64 @llvm.umin.i64(i64 %sum, i64 %quota)
  %some = call i64 @llvm.umax.i64(i64 %allowed, i64 1)
  ret i64 %some
}
