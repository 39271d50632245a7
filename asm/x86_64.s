// The trampoline for System V x86-64, on Linux and macOS. Intel syntax.
//
// On entry:  rdi  the frame: 8 integer registers (6 are used), 8 float registers, then the
//                 stack arguments as the callee reads them; 8 bytes a slot
//            rsi  the function to call
//            rdx  bytes of stack arguments, a multiple of 8
// On return: rax  the callee's rax
//            xmm0 the callee's xmm0
// Keeps every callee-saved register, and touches only rbp among them.
//
// The stack at the call:
//
//     | return address  |
//     | caller's rbp    | <- rbp
//     | padding, 0 or 8 |
//     | stack arguments | <- rsp, a multiple of 16

    .cfi_startproc
    push    rbp
    .cfi_def_cfa_offset 16
    .cfi_offset rbp, -16
    mov     rbp, rsp
    .cfi_def_cfa_register rbp
    mov     r11, rsi

    test    rdx, rdx
    jz      3f
    sub     rsp, rdx
    and     rsp, -16
    // A word at a time, as the frame was just written: a wider load would miss store forwarding.
2:  mov     rax, [rdi + rdx + 120]
    mov     [rsp + rdx - 8], rax
    sub     rdx, 8
    jnz     2b

3:  movq    xmm0, qword ptr [rdi + 64]
    movq    xmm1, qword ptr [rdi + 72]
    movq    xmm2, qword ptr [rdi + 80]
    movq    xmm3, qword ptr [rdi + 88]
    movq    xmm4, qword ptr [rdi + 96]
    movq    xmm5, qword ptr [rdi + 104]
    movq    xmm6, qword ptr [rdi + 112]
    movq    xmm7, qword ptr [rdi + 120]
    mov     rsi, [rdi + 8]
    mov     rdx, [rdi + 16]
    mov     rcx, [rdi + 24]
    mov     r8, [rdi + 32]
    mov     r9, [rdi + 40]
    mov     rdi, [rdi]
    call    r11

    leave
    .cfi_def_cfa rsp, 8
    ret
    .cfi_endproc
