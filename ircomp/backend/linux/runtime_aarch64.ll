; What the runtime needs of AArch64.

@rt.SYS_futex = private constant i64 98
@rt.SYS_getrandom = private constant i64 278
@rt.SYS_sched_getaffinity = private constant i64 123
@rt.default_floats = private constant i64 0

declare i64 @getauxval(i64)

define internal void @rt.pause() alwaysinline nounwind {
  call void @llvm.aarch64.hint(i32 1)  ; yield
  ret void
}

; The control register is the low half, and the status register the high one.
define internal i64 @rt.exchange_floats(i64 %new) alwaysinline nounwind {
  %control = call i64 @llvm.aarch64.get.fpcr()
  %status = call i64 @llvm.aarch64.get.fpsr()
  %new.control = and i64 %new, u0xFFFFFFFF
  %new.status = lshr i64 %new, 32
  call void @llvm.aarch64.set.fpcr(i64 %new.control)
  call void @llvm.aarch64.set.fpsr(i64 %new.status)
  %high = shl i64 %status, 32
  %old = or i64 %high, %control
  ret i64 %old
}

; AT_HWCAP, then AT_HWCAP2, whose meaning is in features.py.
define internal i256 @rt.cpu() nounwind uwtable {
  %first = call i64 @getauxval(i64 16)
  %second = call i64 @getauxval(i64 26)
  %low = zext i64 %first to i256
  %wide = zext i64 %second to i256
  %high = shl i256 %wide, 64
  %both = or i256 %high, %low
  ret i256 %both
}
