#!/bin/sh
# link.sh SIMULATOR FOLDER: makes the four doubles in FOLDER, and in FOLDER/old the same without
# the functions that older releases lack.
#
# A double holds no code. It gives the simulator's sim_NAME the vendor's NAME and soname, so that
# device state exists once in a process.
set -eu
simulator=$1 folder=$2
optional='cuMemcpyBatchAsync.*|HcclCommInitRootInfoConfig|HcclGetErrorString|aclrtMemcpyBatchAsync'
optional="$optional|aclrtStreamAbort|aclrtPointerGetAttributes|aclrtMemGetAddressRange|aclrtDeviceGetUuid"

mkdir -p "$folder/old"
# Test programs that run side by side all ask for the doubles.
exec 9<"$folder"
flock 9
if [ "$folder/ready" -nt "$0" ] && cmp -s "$simulator" "$folder/libdoubles.so"; then
    exit 0
fi
rm -f "$folder/ready"

# double FOLDER SONAME PREFIX OMITTED
double() {
    nm -D --defined-only "$simulator" | sed -n "s/.* T sim_\($3.*\)/\1/p" | grep -vxE "$4" |
        sed 's/.*/void sim_&(void); static void *find_&(void) { return sim_&; }\
            void &(void) __attribute__((ifunc("find_&")));/' |
        ${CC:-cc} -x c - -shared -fPIC -o "$1/new" -L"$folder" -Wl,--no-as-needed -ldoubles \
            -Wl,-soname,"$2",-rpath,'$ORIGIN',-z,nodelete
    mv "$1/new" "$1/$2"
}

# vendors FOLDER OMITTED
vendors() {
    double "$1" libcuda.so.1 cu "$2"
    double "$1" libnccl.so.2 nccl "$2"
    double "$1" libascendcl.so acl "$2"
    double "$1" libhccl.so Hccl "$2"
    ln -sf libcuda.so.1 "$1/libcuda.so"
}

# Files are replaced, not rewritten, because a running test may have them mapped.
cp "$simulator" "$folder/new"
mv "$folder/new" "$folder/libdoubles.so"
ln -sf ../libdoubles.so "$folder/old/libdoubles.so"
vendors "$folder" none
vendors "$folder/old" "$optional"
touch "$folder/ready"
