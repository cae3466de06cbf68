// Package bench times reads and writes between two engines, and checks the
// bytes that they moved.
package bench

import (
	"errors"
	"fmt"
	"math/rand/v2"
	"time"

	"github.com/dustin/go-humanize"

	"github.com/headrace/headrace"
)

// The limits of a cell.
const (
	// MaxBytes is the most memory that a listener gives all its clients together.
	MaxBytes    = 8 << 30
	maxBatch    = 1 << 16
	maxInFlight = 256
)

// An Op is the direction of a transfer.
type Op string

// The directions, as the client sees them.
const (
	Read  Op = "read"
	Write Op = "write"
)

// Memory is the kind of region that the listener exports.
type Memory string

// The kinds of region.
const (
	Host   Memory = "host"   // allocated by the engine, at both ends
	Caller Memory = "caller" // on the Go heap, at both ends
	File   Memory = "file"   // a temporary file; the client uses Host
	CUDA   Memory = "cuda"   // on the first GPU that each end sees
)

// A Cell is one measurement: InFlight operations at a time for Duration, each a
// batch of Batch spans of Block bytes. It is always at least one operation.
type Cell struct {
	Op       Op
	Memory   Memory
	Block    int64
	Batch    int
	InFlight int
	Duration time.Duration
}

// Table returns the usual cells, which take their other fields from base.
func Table(base Cell) []Cell {
	var cells []Cell
	for _, op := range []Op{Read, Write} {
		for _, shape := range []Cell{
			{Block: 8, Batch: 1},
			{Block: 4 << 10, Batch: 1024},
			{Block: 64 << 10, Batch: 64},
			{Block: 1 << 20, Batch: 1},
			{Block: 256 << 20, Batch: 1},
		} {
			base.Op, base.Block, base.Batch = op, shape.Block, shape.Batch
			cells = append(cells, base)
		}
	}
	return cells
}

// Check returns an error if the cell is past a limit.
func (c Cell) Check() error {
	switch {
	case c.Block < 1:
		return errors.New("a block must be at least 1 byte")
	case c.Batch < 1 || c.Batch > maxBatch:
		return fmt.Errorf("a batch must have 1 to %d blocks, not %d", maxBatch, c.Batch)
	case c.InFlight < 1 || c.InFlight > maxInFlight:
		return fmt.Errorf("the operations in flight must number 1 to %d, not %d", maxInFlight, c.InFlight)
	case c.Block > MaxBytes || c.size() > MaxBytes:
		return fmt.Errorf("block %s, batch %d and %d in flight need more than the limit of %s at each end",
			humanize.IBytes(uint64(c.Block)), c.Batch, c.InFlight, humanize.IBytes(MaxBytes))
	}
	return nil
}

// stride leaves a gap after each block of a batch, or the engine would merge them into one.
func (c Cell) stride() int64 {
	if c.Batch == 1 {
		return c.Block
	}
	return 2 * c.Block
}

func (c Cell) size() int64 { return c.stride() * int64(c.Batch) * int64(c.InFlight) }

// spans returns the batch of one of the operations in flight, in shuffled
// order. A block has the same offset at both ends, so that the regions are equal
// after a transfer.
func (c Cell) spans(worker int) []headrace.Span {
	spans := make([]headrace.Span, c.Batch)
	for i, slot := range rand.New(rand.NewPCG(1, uint64(worker))).Perm(c.Batch) {
		offset := int64(worker*c.Batch+slot) * c.stride()
		spans[i] = headrace.Span{Local: offset, Remote: offset, Length: c.Block}
	}
	return spans
}
