/* A decoder, with the Python objects whose memory it uses. */
#pragma once

#include "binding.h"
#include "decoder.h"

typedef struct {
    Decoder decoder;
    Py_buffer *views;
    int held; /* of the views */
    int32_t *tokens;
    int lines; /* of logits, from the last pass */
} Session;

/* From the arguments of `open`. If it fails, Python's error is set, and the session must still be freed. */
bool session_set_up(Session *session, PyObject *args);
