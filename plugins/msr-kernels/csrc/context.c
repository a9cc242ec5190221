/* For `msr_kernels.attention`, which has checked the tensors that come here. */
#include "binding.h"

#include "kernels.h"
#include "team.h"

/* The queries of one task. */
enum { BAND = 96 };

typedef struct {
    const Kernels *kernels;
    Context context;
    int heads;
    int8_t *memory;
    const float *keys, *values;
    size_t key_stride, value_stride;
    Queries queries; /* those of the first head */
} Job;

static int8_t *head_at(const Job *job, int head) {
    return job->memory + head * context_bytes(job->context.positions, job->context.width);
}

static void remember_head(const void *given, int head, int thread) {
    const Job *job = given;
    int offset = head * job->context.width;
    job->kernels->remember(&job->context, job->keys + offset, job->key_stride, job->values + offset,
                           job->value_stride, head_at(job, head));
}

static int bands_of(const Job *job) { return round_up(job->queries.count, BAND) / BAND; }

static void recall_band(const void *given, int index, int thread) {
    const Job *job = given;
    int head = index / bands_of(job), first = index % bands_of(job) * BAND,
        offset = head * job->context.width;
    Queries band = job->queries;
    band.count = band.count - first < BAND ? band.count - first : BAND;
    band.queries += first * band.stride + offset;
    band.out += first * band.out_stride + offset;
    if (band.bias) band.bias += first * band.bias_stride;
    job->kernels->recall(&job->context, head_at(job, head), &band);
}

static PyObject *size(PyObject *module, PyObject *args) {
    int positions, width;
    if (!PyArg_ParseTuple(args, "ii", &positions, &width)) return NULL;
    return PyLong_FromSize_t(context_bytes(positions, width));
}

static PyObject *remember(PyObject *module, PyObject *args) {
    Job job = {0};
    int threads;
    if (!PyArg_ParseTuple(args, "(O&iiiO&)O&nO&ni", find_kernels, &job.kernels, &job.context.positions,
                          &job.heads, &job.context.width, find_address, &job.memory, find_address, &job.keys,
                          &job.key_stride, find_address, &job.values, &job.value_stride, &threads))
        return NULL;
    Py_BEGIN_ALLOW_THREADS
    team_run(threads, remember_head, &job, job.heads);
    Py_END_ALLOW_THREADS
    return Py_NewRef(Py_None);
}

static PyObject *recall(PyObject *module, PyObject *args) {
    Job job = {0};
    Queries *q = &job.queries;
    int threads;
    if (!PyArg_ParseTuple(args, "(O&iiiO&)O&niO&nO&i", find_kernels, &job.kernels, &job.context.positions,
                          &job.heads, &job.context.width, find_address, &job.memory, find_address,
                          &q->queries, &q->stride, &q->count, find_address, &q->bias, &q->bias_stride,
                          find_address, &q->out, &threads))
        return NULL;
    q->out_stride = job.heads * job.context.width;
    Py_BEGIN_ALLOW_THREADS
    team_run(threads, recall_band, &job, job.heads * bands_of(&job));
    Py_END_ALLOW_THREADS
    return Py_NewRef(Py_None);
}

static PyMethodDef METHODS[] = {
    {"context_bytes", size, METH_VARARGS, NULL},
    {"remember", remember, METH_VARARGS, NULL},
    {"recall", recall, METH_VARARGS, NULL},
    {NULL, NULL, 0, NULL},
};

int add_context(PyObject *module) { return PyModule_AddFunctions(module, METHODS); }
