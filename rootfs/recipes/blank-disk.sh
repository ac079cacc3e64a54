#!/bin/bash
# Formats the output disk, which every sandbox's disk is a copy of. It is a new sparse file, so nothing needs
# zeroing, and without backup superblocks or room to grow there is little to copy.
mkfs.ext4 -q -m 0 -J size=64 -O sparse_super2,^resize_inode \
    -E nodiscard,assume_storage_prezeroed=1,num_backup_sb=0,packed_meta_blocks=1 /dev/vmrun/output
sync /dev/vmrun/output
