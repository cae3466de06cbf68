package pipeline

import "sync/atomic"

// Counters are updated as a run goes on.
type Counters struct{ Files, Bytes, Fetched atomic.Int64 }
