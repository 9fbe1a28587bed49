; What the runtime needs of x86-64.

@rt.SYS_futex = private constant i64 202
@rt.SYS_getrandom = private constant i64 318
@rt.SYS_sched_getaffinity = private constant i64 204
@rt.default_floats = private constant i64 u0x1F80

define internal void @rt.pause() alwaysinline nounwind {
  call void @llvm.x86.sse2.pause()
  ret void
}

define internal i64 @rt.exchange_floats(i64 %new) alwaysinline nounwind {
  %place = alloca i32
  call void @llvm.x86.sse.stmxcsr(ptr %place)
  %old.32 = load i32, ptr %place
  %new.32 = trunc i64 %new to i32
  store i32 %new.32, ptr %place
  call void @llvm.x86.sse.ldmxcsr(ptr %place)
  %old = zext i32 %old.32 to i64
  ret i64 %old
}

; llvmlite assembles only for the host, so these two are machine code.
; push rbx; mov eax, edi; mov ecx, esi; mov r8, rdx; cpuid; store eax, ebx, ecx at r8; pop rbx; ret
define internal void @rt.cpuid(i32, i32, ptr) naked noinline nounwind
    prologue [23 x i8] c"\53\89\F8\89\F1\49\89\D0\0F\A2\41\89\00\41\89\58\04\41\89\48\08\5B\C3" {
  unreachable
}

; xor ecx, ecx; xgetbv; ret
define internal i32 @rt.xgetbv() naked noinline nounwind prologue [6 x i8] c"\31\C9\0F\01\D0\C3" {
  unreachable
}

; Register number `which` of a leaf of cpuid, or zero if the CPU has no such leaf.
define internal i256 @rt.leaf(i32 %leaf, i32 %subleaf, i64 %which) nounwind uwtable {
  %registers = alloca [3 x i32]
  %range = and i32 %leaf, u0x80000000
  call void @rt.cpuid(i32 %range, i32 0, ptr %registers)
  %highest = load i32, ptr %registers
  call void @rt.cpuid(i32 %leaf, i32 %subleaf, ptr %registers)
  %register.at = getelementptr i32, ptr %registers, i64 %which
  %register = load i32, ptr %register.at
  %exists = icmp ule i32 %leaf, %highest
  %word = select i1 %exists, i32 %register, i32 0
  %wide = zext i32 %word to i256
  ret i256 %wide
}

; Words of 32 bits, whose meaning is in features.py.
define internal i256 @rt.cpu() nounwind uwtable {
entry:
  %word0 = call i256 @rt.leaf(i32 1, i32 0, i64 2)
  %word1 = call i256 @rt.leaf(i32 7, i32 0, i64 1)
  %word2 = call i256 @rt.leaf(i32 7, i32 0, i64 2)
  %word3 = call i256 @rt.leaf(i32 7, i32 1, i64 0)
  %word4 = call i256 @rt.leaf(i32 u0x80000001, i32 0, i64 2)
  %osxsave = lshr i256 %word0, 27
  %readable = trunc i256 %osxsave to i1
  br i1 %readable, label %read, label %join
read:
  %xcr0 = call i32 @rt.xgetbv()
  br label %join
join:
  %saved_by_os = phi i32 [0, %entry], [%xcr0, %read]
  %word5 = zext i32 %saved_by_os to i256
  %at1 = shl i256 %word1, 32
  %at2 = shl i256 %word2, 64
  %at3 = shl i256 %word3, 96
  %at4 = shl i256 %word4, 128
  %at5 = shl i256 %word5, 160
  %to1 = or i256 %word0, %at1
  %to2 = or i256 %to1, %at2
  %to3 = or i256 %to2, %at3
  %to4 = or i256 %to3, %at4
  %to5 = or i256 %to4, %at5
  ret i256 %to5
}
