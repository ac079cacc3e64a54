#!/bin/bash
# Formats the output disk, which every sandbox's disk is a copy of. It is a new sparse file, so nothing needs
# zeroing, and without backup superblocks or room to grow there is little to copy. An orphan file would be 2 MiB more,
# which every mount reads block by block.
mkdir -p /run/vmrun/blank/{upper,work}
mkfs.ext4 -q -m 0 -J size=64 -O sparse_super2,^resize_inode,^orphan_file -d /run/vmrun/blank \
    -E nodiscard,assume_storage_prezeroed=1,num_backup_sb=0,packed_meta_blocks=1 /dev/vmrun/output
sync /dev/vmrun/output
