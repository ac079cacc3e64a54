// A QEMU plugin that keeps the lab's nested guests from getting an interrupt twice.
//
// When VMRUN injects an interrupt, QEMU 11.1 delivers it but leaves its vector in `exception_index` (`helper_vmrun`
// in target/i386/tcg/system/svm_helper.c). If another thread wakes the CPU before the guest's next exit, the main loop
// takes that for a pending exception and delivers it again, although interrupts are off. The guest then hangs,
// panics or triple-faults. The loop clears the field whenever it has served a request, and asking it to poll the
// APIC is a request with no other effect.

#include <stdint.h>

enum { ON_INTERRUPT = 1, POLL_THE_APIC = 0x10 };

// QEMU exports these.
extern __thread void *current_cpu;
void cpu_set_interrupt(void *cpu, int request);
void qemu_plugin_register_vcpu_discon_cb(uint64_t plugin, int kinds, void (*callback)(void), void *data);

int qemu_plugin_version = 7;

static void after_interrupt(void) {
    cpu_set_interrupt(current_cpu, POLL_THE_APIC);
}

int qemu_plugin_install(uint64_t plugin) {
    qemu_plugin_register_vcpu_discon_cb(plugin, ON_INTERRUPT, after_interrupt, 0);
    return 0;
}
