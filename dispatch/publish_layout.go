package dispatch

import (
	"context"
	"crypto/rand"
	"fmt"
	"maps"
	"reflect"
	"slices"

	"github.com/headrace/headrace"
	"github.com/headrace/headrace/dispatch/internal/live"
	"github.com/headrace/headrace/internal/memory"
	"github.com/headrace/headrace/safetensors"
)

// A layout is one rank's listing and the exports that it names. It does not
// change once it is made.
type layout struct {
	engine  *headrace.Engine
	listing *live.Listing
	extents []extent // one for each of the listing's exports
	exports map[extent]*headrace.Export
}

// An extent is a region from its first tensor to the end of its last.
type extent struct {
	region     *headrace.Region
	start, end int64
}

// updated returns l itself if the update changes only bytes.
func (l *layout) updated(update Update) (*layout, error) {
	metadata := update.Metadata
	if metadata == nil {
		metadata = l.listing.Metadata
	}
	if update.Tensors != nil {
		return newLayout(update.Tensors, metadata, l)
	}
	for _, e := range l.extents {
		if err := checkUsable(l.engine, e.region); err != nil {
			return nil, fmt.Errorf("a tensor has moved, so the update must list them all: %w", err)
		}
	}
	if maps.Equal(metadata, l.listing.Metadata) {
		return l, nil
	}
	listing := *l.listing
	listing.ID, listing.Metadata = rand.Text(), maps.Clone(metadata)
	return &layout{l.engine, &listing, l.extents, l.exports}, listing.CheckLimits()
}

// newLayout keeps the exports of old that still fit, so that readers keep their
// attachments, and returns old if nothing differs.
func newLayout(tensors []LiveTensor, metadata map[string]string, old *layout) (*layout, error) {
	listing, extents, err := list(old.engine, tensors)
	if err != nil {
		return nil, err
	}
	listing.Metadata = maps.Clone(metadata)
	if err := listing.CheckLimits(); err != nil {
		return nil, err
	}
	l := &layout{old.engine, listing, extents, make(map[extent]*headrace.Export, len(extents))}
	for _, e := range extents {
		export := old.exports[e]
		if export == nil {
			if export, err = e.region.Export(headrace.ExportConfig{Offset: e.start, Length: e.end - e.start, Rights: headrace.Read}); err != nil {
				l.closeExcept(old)
				return nil, err
			}
		}
		l.exports[e], listing.Exports = export, append(listing.Exports, live.Export{Token: export.Token()})
	}
	if was := old.listing; was != nil && slices.Equal(was.Exports, listing.Exports) && maps.Equal(was.Metadata, metadata) && reflect.DeepEqual(was.Tensors, listing.Tensors) {
		return old, nil
	}
	return l, nil
}

// list checks tensors, and returns their listing without its exports.
func list(engine *headrace.Engine, tensors []LiveTensor) (*live.Listing, []extent, error) {
	listing := &live.Listing{ID: rand.Text(), Tensors: make([]live.Tensor, len(tensors))}
	var extents []extent
	byRegion, isWhole := map[*headrace.Region]int32{}, make(map[string]bool, len(tensors))
	for i, t := range tensors {
		size, err := t.BoxSize(t.Box)
		if err == nil {
			err = checkFit(t.Name, t.Region, memory.Range{Offset: t.Offset, Length: size})
		}
		if err != nil {
			return nil, nil, err
		} else if whole, found := isWhole[t.Name]; whole || found && t.Box == nil {
			return nil, nil, fmt.Errorf("two tensors are named %q", t.Name)
		}
		t.Shape = slices.Clone(t.Shape)
		if isWhole[t.Name], listing.Tensors[i].Tensor = t.Box == nil, t.Tensor; size == 0 {
			continue
		}
		index, ok := byRegion[t.Region]
		if !ok {
			if err := checkUsable(engine, t.Region); err != nil {
				return nil, nil, fmt.Errorf("tensor %q: %w", t.Name, err)
			}
			index = int32(len(extents))
			byRegion[t.Region], extents = index, append(extents, extent{t.Region, t.Offset, 0})
		}
		e := &extents[index]
		e.start, e.end = min(e.start, t.Offset), max(e.end, t.Offset+size)
		if t.Box != nil {
			t.Box = &safetensors.Box{Start: slices.Clone(t.Box.Start), Shape: slices.Clone(t.Box.Shape)}
		}
		listing.Tensors[i].Shards = []live.Shard{{Box: t.Box, Copies: []live.Place{{Export: index, Offset: t.Offset}}}}
	}
	for _, t := range listing.Tensors {
		for _, s := range t.Shards {
			s.Copies[0].Offset -= extents[s.Copies[0].Export].start
		}
	}
	return listing, extents, nil
}

// pack lays ranges end to end in window.
func (l *layout) pack(ctx context.Context, window *headrace.Region, ranges []live.Range) error {
	var spans []headrace.Span
	used := int64(0)
	for i, r := range ranges {
		if int(r.Export) >= len(l.extents) || r.Offset+r.Length > l.extents[r.Export].end-l.extents[r.Export].start {
			return fmt.Errorf("%w: %+v is not in an export", headrace.ErrRange, r)
		}
		from := l.extents[r.Export]
		spans, used = append(spans, headrace.Span{Local: used, Remote: from.start + r.Offset, Length: r.Length}), used+r.Length
		if i+1 == len(ranges) || ranges[i+1].Export != r.Export {
			if err := l.engine.Copy(ctx, window, from.region, spans); err != nil {
				return err
			}
			spans = spans[:0]
		}
	}
	return nil
}

// closeExcept closes the exports that other does not have.
func (l *layout) closeExcept(other *layout) {
	for e, export := range l.exports {
		if other.exports[e] != export {
			_ = export.Close()
		}
	}
}
