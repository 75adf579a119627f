// Open MPI: rank 0 asks, and rank 1 sends. Datatypes are built before the clock starts.
//
// MPI's default error handler ends the job, so no status is checked.

#include <mpi.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "harness.h"

enum { READER, OWNER };

// The source in the owner, the target in the reader.
static uint8_t *pool;
static MPI_Datatype blocks;
// Empty, except that `small` is a round trip with its size each way.
static uint8_t request[4096];
static int request_bytes;

static void prepare(const workload *work, const int64_t *ids) {
    int count = (int)work->block_count, words = (int)(work->block_bytes / 8);
    if (count == 1) {
        MPI_Type_contiguous(words, MPI_UINT64_T, &blocks);
    } else {
        MPI_Aint *offsets = allocate(work->block_count, sizeof *offsets);
        for (int i = 0; i < count; i++) offsets[i] = (MPI_Aint)(ids[i] * work->block_bytes);
        MPI_Type_create_hindexed_block(count, words, offsets, MPI_UINT64_T, &blocks);
        free(offsets);
    }
    MPI_Type_commit(&blocks);
    request_bytes = strcmp(work->name, "small") == 0 ? (int)sizeof request : 0;
}

static void serve(const job *plan) {
    int pid = (int)getpid();
    pool_fill(pool, plan->pool_bytes);
    MPI_Send(&pid, 1, MPI_INT, READER, 0, MPI_COMM_WORLD);
    for (size_t i = 0; i < plan->workload_count; i++) {
        const workload *work = &plan->workloads[i];
        prepare(work, work->source_ids);
        for (size_t done = 0; done < work->transfer_count; done++) {
            MPI_Recv(request, request_bytes, MPI_BYTE, READER, 0, MPI_COMM_WORLD,
                     MPI_STATUS_IGNORE);
            MPI_Send(pool, 1, blocks, READER, 0, MPI_COMM_WORLD);
        }
        MPI_Type_free(&blocks);
    }
}

static void transfer(const workload *work) {
    (void)work;
    MPI_Sendrecv(request, request_bytes, MPI_BYTE, OWNER, 0, pool, 1, blocks, OWNER, 0,
                 MPI_COMM_WORLD, MPI_STATUS_IGNORE);
}

static void measure(const job *plan) {
    int owner;
    MPI_Recv(&owner, 1, MPI_INT, OWNER, 0, MPI_COMM_WORLD, MPI_STATUS_IGNORE);
    trials_init(owner, pool, 0);
    for (size_t i = 0; i < plan->workload_count; i++) {
        const workload *work = &plan->workloads[i];
        prepare(work, work->target_ids);
        trial_run(work, transfer);
        trial_report("");
        MPI_Type_free(&blocks);
    }
}

int main(int argc, char **argv) {
    const job *plan = job_parse(argc, argv, "");
    int rank, size;
    MPI_Init(NULL, NULL);
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    MPI_Comm_size(MPI_COMM_WORLD, &size);
    if (size != 2) fail("run this under mpirun -n 2");
    pool = pool_new(plan->pool_bytes);
    if (rank == READER) measure(plan);
    else serve(plan);
    // The owner must outlive the last report, which reads its memory figures.
    MPI_Barrier(MPI_COMM_WORLD);
    MPI_Finalize();
    return 0;
}
