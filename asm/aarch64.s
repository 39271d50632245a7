// The trampoline for AAPCS64 (Linux) and Apple arm64.
//
// The two conventions differ only in where stack arguments lie: AAPCS64 gives each 8 bytes, and
// Apple packs them at their own alignment. The frame arrives laid out for one or the other.
//
// On entry:  x0  the frame: 8 integer registers, 8 float registers (8 bytes each), then the
//                stack arguments as the callee reads them
//            x1  the function to call
//            x2  bytes of stack arguments, a multiple of 8
// On return: x0  the callee's x0
//            x1  the bits of the callee's d0
// Keeps every callee-saved register, and leaves x18, which Apple reserves, alone.
//
// The stack at the call:
//
//     | return address  |
//     | caller's x29    | <- x29, a frame record, which Apple requires
//     | padding, 0 or 8 |
//     | stack arguments | <- sp, a multiple of 16

    .cfi_startproc
    stp     x29, x30, [sp, #-16]!
    .cfi_def_cfa_offset 16
    mov     x29, sp
    .cfi_def_cfa x29, 16
    .cfi_offset x30, -8
    .cfi_offset x29, -16
    mov     x9, x1

    cbz     x2, 3f
    sub     x10, sp, x2
    and     sp, x10, #-16
    add     x10, x0, #128
2:  subs    x2, x2, #8
    ldr     x11, [x10, x2]
    str     x11, [sp, x2]
    b.ne    2b

3:  ldp     d0, d1, [x0, #64]
    ldp     d2, d3, [x0, #80]
    ldp     d4, d5, [x0, #96]
    ldp     d6, d7, [x0, #112]
    ldp     x6, x7, [x0, #48]
    ldp     x4, x5, [x0, #32]
    ldp     x2, x3, [x0, #16]
    ldp     x0, x1, [x0]
    blr     x9

    fmov    x1, d0
    mov     sp, x29
    .cfi_def_cfa sp, 16
    ldp     x29, x30, [sp], #16
    .cfi_def_cfa_offset 0
    .cfi_restore x30
    .cfi_restore x29
    ret
    .cfi_endproc
