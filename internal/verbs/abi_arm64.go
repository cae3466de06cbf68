package verbs

// qpSize is that of struct ibv_qp, which holds a pthread mutex.
const qpSize = 168
