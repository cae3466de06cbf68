package dispatch

import (
	"context"
	"errors"

	"github.com/headrace/headrace"
)

// A Server offers one tree or file to the peers of an engine.
type Server struct{}

// ServeProgress says how far a server has come with the tree as it last saw it.
type ServeProgress struct {
	Files, Bytes, HashedBytes int64
	Listed                    bool   // Files and Bytes are known
	Version                   string // empty until all is hashed
}

// Serve returns as soon as pullers may connect.
func Serve(engine *headrace.Engine, path string, opts ServeOptions) (*Server, error) {
	return nil, errors.ErrUnsupported
}

// Progress returns the current state.
func (s *Server) Progress() ServeProgress { return ServeProgress{} }

// Ready waits for the first seal.
func (s *Server) Ready(ctx context.Context) error { return errors.ErrUnsupported }

// Close stops serving.
func (s *Server) Close() error { return errors.ErrUnsupported }
