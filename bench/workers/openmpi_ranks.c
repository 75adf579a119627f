// Open MPI on the workloads of a group. Its default error handler ends the job, so no status is checked.

#include <mpi.h>

#include "harness.h"

static uint8_t *source, *target;

static void prepare(const workload *work, uint8_t *new_source, uint8_t *new_target) {
    (void)work;
    source = new_source;
    target = new_target;
}

static void barrier(void) { MPI_Barrier(MPI_COMM_WORLD); }

static void maximum(int64_t *values, size_t count) {
    MPI_Allreduce(MPI_IN_PLACE, values, (int)count, MPI_INT64_T, MPI_MAX, MPI_COMM_WORLD);
}

static void send_to(const workload *work, size_t rank, bool echoes) {
    MPI_Send(echoes ? target : source, (int)work->len_bytes, MPI_BYTE, (int)rank, 0, MPI_COMM_WORLD);
}

static void recv_from(const workload *work, size_t rank) {
    MPI_Recv(target, (int)work->len_bytes, MPI_BYTE, (int)rank, 0, MPI_COMM_WORLD, MPI_STATUS_IGNORE);
}

static void all_to_all(const workload *work) {
    int count = (int)work->block_bytes;
    MPI_Alltoall(source, count, MPI_BYTE, target, count, MPI_BYTE, MPI_COMM_WORLD);
}

static void all_reduce(const workload *work) {
    int count = (int)(work->len_bytes / sizeof(float));
    MPI_Allreduce(MPI_IN_PLACE, target, count, MPI_FLOAT, MPI_SUM, MPI_COMM_WORLD);
}

int main(int argc, char **argv) {
    const job *plan = job_parse(argc, argv, "");
    int rank, size;
    MPI_Init(NULL, NULL);
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    MPI_Comm_size(MPI_COMM_WORLD, &size);
    ranks_run(plan, &(rank_client){.rank = rank, .size = size, .prepare = prepare,
                                   .barrier = barrier, .maximum = maximum, .send = send_to,
                                   .recv = recv_from, .all_to_all = all_to_all,
                                   .all_reduce = all_reduce});
    MPI_Finalize();
    return 0;
}
