package dispatch

import (
	"context"
	"errors"
	"fmt"
	"sync"
	"time"

	"github.com/headrace/headrace"
	"github.com/headrace/headrace/dispatch/internal/codec"
	"github.com/headrace/headrace/dispatch/internal/gather"
	"github.com/headrace/headrace/dispatch/internal/manifest"
	"github.com/headrace/headrace/dispatch/internal/tree"
)

const (
	// gatherStream is the engine stream on which a reader asks for parts of chunks.
	gatherStream = "dispatch.gather"
	// maxGatherers is how many such streams, each with a window, a server has at once.
	maxGatherers = 4096
)

var chunkBuffers = sync.Pool{New: func() any { return new([manifest.ChunkSize]byte) }}

// answerGather fills one window again and again, until the reader closes the stream.
func (s *Server) answerGather(_ context.Context, stream *headrace.Stream) {
	e := codec.NewEncoder(stream)
	if err := s.gatherFor(stream, e); err != nil && !s.closed.Load() {
		_ = manifest.Reply(e, err, nil)
	}
}

func (s *Server) gatherFor(stream *headrace.Stream, e codec.Encoder) error {
	d := codec.NewDecoder(stream)
	_ = stream.SetReadDeadline(time.Now().Add(headrace.DefaultTimeout))
	token, err := gather.DecodeHello(d)
	if err != nil {
		return err
	}
	_ = stream.SetReadDeadline(time.Time{})
	defer s.gatherers.Add(-1)
	if s.gatherers.Add(1) > maxGatherers {
		return fmt.Errorf("the server is at its limit of %d streams for parts of chunks", maxGatherers)
	}
	offered, ok := s.offers.Load(token)
	if !ok {
		return fmt.Errorf("%w: the server no longer offers that listing", ErrChanged)
	}
	t := offered.(*tree.Tree)
	files := t.Open()
	defer files.Close()
	window, windowToken, err := exportWindow(s.engine)
	if err != nil {
		return err
	}
	defer window.Close()
	for err = manifest.Reply(e, nil, func() { e.Text(windowToken) }); err == nil; {
		parts, err := gather.Decode(d)
		if err != nil {
			return err
		}
		verified, hash, err := fillWindow(window, t.Listing, files, parts)
		if err != nil {
			return err
		}
		if err := manifest.Reply(e, nil, func() { e.Uint(int64(verified)); e.Raw(hash[:]) }); err != nil {
			return err
		}
	}
	return err
}

// exportWindow returns memory in which to lay bytes end to end for one reader.
// Closing it closes its export.
func exportWindow(engine *headrace.Engine) (_ *headrace.Region, token string, _ error) {
	window, err := engine.Alloc(gather.WindowSize)
	if err != nil {
		return nil, "", err
	}
	export, err := window.Export(headrace.ExportConfig{Rights: headrace.Read})
	if err != nil {
		return nil, "", errors.Join(err, window.Close())
	}
	return window, export.Token(), nil
}

// fillWindow stops at the first chunk that lacks its hash, and says how many came before it.
func fillWindow(window *headrace.Region, listing *manifest.Listing, files tree.Files, parts []gather.Part) (verified int, _ manifest.Hash, _ error) {
	buffer := chunkBuffers.Get().(*[manifest.ChunkSize]byte)
	defer chunkBuffers.Put(buffer)
	filled := window.Bytes()[:0]
	for i, part := range parts {
		index, ok := listing.Find(part.Offset)
		if !ok {
			return 0, manifest.Hash{}, fmt.Errorf("offset %d is outside the tree", part.Offset)
		}
		start := part.Offset - listing.Entries[index].Offset
		chunk := buffer[:min(manifest.ChunkSize, listing.Entries[index].Size-start)]
		if err := files.ReadAt(index, chunk, start); err != nil {
			return 0, manifest.Hash{}, err
		}
		if manifest.Sum(chunk) != part.Hash {
			return i, manifest.Hash{}, nil
		}
		for _, runs := range part.Runs {
			if runs.End() > int64(len(chunk)) {
				return 0, manifest.Hash{}, fmt.Errorf("a run is outside the chunk at %d", part.Offset)
			}
			filled = gather.Append(filled, chunk, runs)
		}
	}
	return len(parts), manifest.Sum(filled), nil
}
